//go:build !lite

package gcepd

import (
	"bytes"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"golang.org/x/oauth2"
	"google.golang.org/api/googleapi"

	"stowage/backends"
	"stowage/backends/internal/clouddisk"
	"stowage/backends/internal/remote"
)

// throttled is the reason that comes with a 403 until the next minute begins.
const throttled = "rateLimitExceeded"

func isThrottled(status int, body []byte) bool {
	return status == http.StatusForbidden && bytes.Contains(body, []byte(`"`+throttled+`"`))
}

func explain(err error) error {
	if err == nil {
		return nil
	}
	if refusal, ok := errors.AsType[*oauth2.RetrieveError](err); ok && refusal.Response.StatusCode < http.StatusInternalServerError {
		return remote.Explain(serviceName, http.StatusUnauthorized, err)
	}
	api, ok := errors.AsType[*googleapi.Error](err)
	if !ok {
		return remote.Explain(serviceName, 0, err)
	}
	for _, item := range api.Errors {
		if item.Reason == throttled { // the transport has waited for as long as it could
			return remote.Explain(serviceName, http.StatusTooManyRequests, err)
		}
		// Each has two spellings: at once in a reply, or late in an operation.
		switch strings.ToLower(strings.ReplaceAll(item.Reason, "_", "")) {
		case "conditionnotmet", "resourcenotready", "alreadyexists", "resourcealreadyexists", "ratelimitexceeded", "resourceoperationrateexceeded":
			return fmt.Errorf("%w: %s", clouddisk.ErrRaced, item.Message)
		case "quotaexceeded", "zoneresourcepoolexhausted":
			return backends.ErrNoSpace.Errorf("%s: %s", serviceName, item.Message)
		case "resourceinusebyanotherresource":
			return backends.ErrInUse.Errorf("%s: %s", serviceName, item.Message)
		}
	}
	return remote.Explain(serviceName, api.Code, err)
}

// explainSize is explain for a request that gives a disk a size.
func explainSize(err error, size int64) error {
	if message := saying(err, "Disk size cannot be"); message != "" {
		return backends.ErrInvalid.Errorf("%s refuses the size %s; ask for one that the disk's type allows: %s", serviceName, backends.FormatSize(size), message)
	}
	return explain(err)
}

// saying returns the service's message if it has the words, for the refusals that have no reason of their own.
func saying(err error, words string) string {
	if api, ok := errors.AsType[*googleapi.Error](err); ok {
		for _, item := range api.Errors {
			if strings.Contains(item.Message, words) {
				return item.Message
			}
		}
	}
	return ""
}

func isMissing(err error) bool {
	api, ok := errors.AsType[*googleapi.Error](err)
	return ok && api.Code == http.StatusNotFound
}
