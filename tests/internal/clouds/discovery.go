package clouds

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/harness"
)

// discovery is Google's description of an API.
type discovery struct {
	Parameters map[string]schema
	Schemas    map[string]schema
	Resources  map[string]struct{ Methods map[string]method }
}

type method struct {
	Path, HTTPMethod string
	Parameters       map[string]schema
	Request          *schema
}

type schema struct {
	Ref                                          string `json:"$ref"`
	Type, Format, Pattern, Location, Description string
	Required                                     bool
	Enum                                         []string
	Properties                                   map[string]schema
	Items, AdditionalProperties                  *schema
}

// loadDiscovery reads the document of Compute Engine that the SDK's module ships.
func loadDiscovery(t testing.TB) (d discovery) {
	text, err := os.ReadFile(harness.Program("compute-api.json"))
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(text, &d))
	return d
}

// check holds a request to a method. body is nil if there is none.
func (d discovery) check(m method, r *http.Request, body any) error {
	for name := range r.URL.Query() {
		if m.Parameters[name].Location != "query" && d.Parameters[name].Type == "" {
			return fmt.Errorf("unknown parameter %s", name)
		}
	}
	for name, parameter := range m.Parameters {
		value := r.PathValue(name) + r.URL.Query().Get(name)
		if parameter.Required || value != "" {
			if err := parameter.checkText(name, value); err != nil || value == "" {
				return fmt.Errorf("parameter %s is %q", name, value)
			}
		}
	}
	if (m.Request == nil) != (body == nil) {
		return fmt.Errorf("the body is %v", body)
	}
	if body == nil {
		return nil
	}
	return d.checkValue("body", *m.Request, body)
}

func (s schema) checkText(name, text string) error {
	_, notNumber := strconv.ParseInt(text, 10, 64)
	if s.Enum != nil && !slices.Contains(s.Enum, text) || s.Format == "int64" && notNumber != nil ||
		s.Pattern != "" && !regexp.MustCompile("^(?:"+s.Pattern+")$").MatchString(text) {
		return fmt.Errorf("%s cannot be %q", name, text)
	}
	return nil
}

func (d discovery) checkValue(name string, s schema, value any) error {
	if strings.Contains(s.Description, "[Output Only]") {
		return fmt.Errorf("%s is output only", name)
	}
	if s.Ref != "" {
		s = d.Schemas[s.Ref]
	}
	switch value := value.(type) {
	case string:
		if s.Type == "string" {
			return s.checkText(name, value)
		}
	case bool:
		if s.Type == "boolean" {
			return nil
		}
	case object:
		for key, field := range value {
			fieldSchema, known := s.Properties[key]
			if s.AdditionalProperties != nil {
				fieldSchema, known = *s.AdditionalProperties, true
			}
			if !known {
				return fmt.Errorf("%s has no field %s", name, key)
			}
			if err := d.checkValue(name+"."+key, fieldSchema, field); err != nil {
				return err
			}
		}
		if s.Type == "object" {
			return nil
		}
	}
	return fmt.Errorf("%s is not a valid %s", name, s.Type)
}
