package flex

import (
	"encoding/json"
	"errors"
	"io"
	"strconv"
	"strings"

	"stowage/backends"
)

// decodeObject parses a call's JSON argument. It does not decode into a struct, because encoding/json matches keys with
// Unicode case folding: a pod's author could write "ſ" for "s", and so set a key that only the kubelet may set.
//
// On an error it also returns what it has read so far. Its errors never quote the text, which may hold secrets.
func decodeObject(text string) (map[string]string, error) {
	object := map[string]string{}
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.UseNumber()
	malformed := func(problem string) error {
		return backends.ErrInvalid.Errorf(`the options %s (at byte %d); give one JSON object in single quotes, such as '{"name": "data"}'`, problem, decoder.InputOffset())
	}
	next := func() (json.Token, error) {
		token, err := decoder.Token()
		if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			return nil, malformed("end too soon")
		}
		if err != nil {
			return nil, malformed("are not valid JSON")
		}
		return token, nil
	}

	if token, err := next(); err != nil {
		return object, err
	} else if token != json.Delim('{') {
		return object, malformed("are not a JSON object")
	}
	for {
		token, err := next()
		key, isKey := token.(string)
		if err != nil {
			return object, err
		}
		if !isKey {
			break // the closing brace
		}
		if _, twice := object[key]; twice {
			return object, errGivenTwice(key)
		}
		object[key] = ""
		if token, err = next(); err != nil {
			return object, err
		}
		switch value := token.(type) {
		case string:
			object[key] = value
		case json.Number:
			object[key] = value.String()
		case bool:
			object[key] = strconv.FormatBool(value)
		default:
			return object, backends.ErrInvalid.Errorf("the value of %s must be a string, a number or a boolean", backends.Quote(key))
		}
	}
	if _, err := decoder.Token(); !errors.Is(err, io.EOF) {
		return object, malformed("go on after the closing brace")
	}
	return object, nil
}

func errGivenTwice(key string) error {
	return backends.ErrInvalid.Errorf("%s is given twice; remove one", backends.Quote(key))
}
