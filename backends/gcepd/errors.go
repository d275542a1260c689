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

// throttled is the reason in a 403 response when the per-minute rate limit is used up.
const throttled = "rateLimitExceeded"

func isThrottled(status int, body []byte) bool {
	return status == http.StatusForbidden && bytes.Contains(body, []byte(`"`+throttled+`"`))
}

// classify maps an error from the SDK to one of the backends errors, or to clouddisk.ErrRaced.
func classify(err error) error {
	if err == nil {
		return nil
	}
	if refusal, ok := errors.AsType[*oauth2.RetrieveError](err); ok && refusal.Response.StatusCode < http.StatusInternalServerError {
		return remote.Classify(serviceName, http.StatusUnauthorized, err)
	}
	api, ok := errors.AsType[*googleapi.Error](err)
	if !ok {
		return remote.Classify(serviceName, 0, err)
	}
	for _, item := range api.Errors {
		if item.Reason == throttled { // the transport has already retried for as long as the deadline allows
			return remote.Classify(serviceName, http.StatusTooManyRequests, err)
		}
		// A reason is in camelCase in an immediate response, and in UPPER_SNAKE_CASE in a failed operation.
		switch strings.ToLower(strings.ReplaceAll(item.Reason, "_", "")) {
		case "conditionnotmet", "resourcenotready", "alreadyexists", "resourcealreadyexists", "ratelimitexceeded", "resourceoperationrateexceeded":
			return fmt.Errorf("%w: %s", clouddisk.ErrRaced, item.Message)
		case "quotaexceeded", "zoneresourcepoolexhausted":
			return backends.ErrNoSpace.Errorf("%s: %s", serviceName, item.Message)
		case "resourceinusebyanotherresource":
			return backends.ErrInUse.Errorf("%s: %s", serviceName, item.Message)
		}
	}
	return remote.Classify(serviceName, api.Code, err)
}

// classifySize is classify for a request that sets a disk's size.
func classifySize(err error, size int64) error {
	if message := messageContaining(err, "Disk size cannot be"); message != "" {
		return backends.ErrInvalid.Errorf("%s refuses the size %s; ask for one that the disk's type allows: %s", serviceName, backends.FormatSize(size), message)
	}
	return classify(err)
}

// messageContaining returns the service's error message if it contains words, and otherwise "". Some refusals have no
// reason code of their own.
func messageContaining(err error, words string) string {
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
