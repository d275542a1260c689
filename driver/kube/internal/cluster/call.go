package cluster

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"stowage/driver/flex"
	"stowage/driver/internal/managed"
)

// refusal is a Failure that a driver has answered with.
type refusal struct {
	code    flex.Code
	message string
}

func (r refusal) Error() string { return r.message }

// call runs a pool's driver on a node for as long as that takes, and decodes the JSON that it prints.
func call[Answer any](ctx context.Context, c *Cluster, node, poolName string, args ...string) (answer Answer, err error) {
	var stdout, stderr bytes.Buffer
	err = c.exec(ctx, node, append([]string{"/stowage", "--pool=" + poolName}, args...), &stdout, &stderr)
	if ctx.Err() != nil {
		return answer, fmt.Errorf("interrupted, though the driver on node %s may carry on to the end", node)
	}
	if err == nil {
		return answer, json.Unmarshal(stdout.Bytes(), &answer)
	}
	var reply flex.Reply
	if json.Unmarshal(stdout.Bytes(), &reply) == nil && reply.Message != "" {
		return answer, refusal{reply.Code, managed.ForKubectl(reply.Message, node, poolName)}
	}
	return answer, fmt.Errorf("node %s: %s", node, cmp.Or(strings.TrimSpace(stderr.String()), err.Error()))
}

// isFinal reports whether a driver has refused a call outright, and so has made nothing.
func isFinal(err error) bool {
	r, isRefusal := errors.AsType[refusal](err)
	return isRefusal && r.code != flex.Unavailable && r.code != flex.Internal
}
