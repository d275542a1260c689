package backends

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// A StorageClass that was written for an in-tree plugin should keep working when only its provisioner is changed. A
// parameter that still chooses something for each volume is an ordinary option of ClassScope. Every other parameter
// gets a row in the backend's option table from one of the functions in this file, and may have the same name as a
// setting. Such a parameter is checked and then dropped, so the backend never sees its value.

// inTreeCheck returns an error if a pool with these settings cannot honour a parameter's value.
type inTreeCheck func(value string, table Options, settings Values) error

// InTree returns the row of a parameter that check holds against the pool's settings.
// Its error follows the parameter's name, and must say what to do instead.
//
//go:noinline
func InTree(name, help string, check func(value string, settings Values) error) Option {
	return inTreeRow(name, help, func(value string, _ Options, settings Values) error { return check(value, settings) })
}

func inTreeRow(name, help string, check inTreeCheck) Option {
	return Option{Name: name, Scope: InTreeScope, Help: help, inTree: check}
}

// SameAs returns the row of a parameter that has become a setting, and is accepted
// if the two agree. Lists name the servers of one cluster, so one in common is enough.
//
//go:noinline
func SameAs(name, setting string) Option {
	return inTreeRow(name, "Accepted if it agrees with the setting "+setting, func(value string, table Options, settings Values) error {
		option, err := table.Find(setting)
		if err != nil {
			return err
		}
		given, have := []string{value}, []string{settings[setting]}
		if option.List {
			given, have = strings.Split(value, ","), strings.Split(settings[setting], ",")
		}
		for _, text := range given {
			if usual, err := option.Check(strings.TrimSpace(text)); err == nil && slices.Contains(have, usual) {
				return nil
			}
		}
		return Disagrees(value, setting, settings)
	})
}

// Disagrees returns the error for a parameter whose value differs from the pool's setting.
func Disagrees(value, setting string, settings Values) error {
	return fmt.Errorf("the class asks for %s, but the setting %s in pool.yaml is %s; remove the parameter, or give the class a pool with that setting",
		Quote(value), setting, Quote(settings[setting]))
}

// ReplacedBy returns the row of a parameter that cannot be compared with the setting that
// does its job, such as the name of a Secret. It is accepted if the pool has that setting.
// Its value may be a password, and is never shown.
//
//go:noinline
func ReplacedBy(name, setting string) Option {
	return InTree(name, "Ignored if the pool has the setting "+setting+", which takes its place", func(_ string, settings Values) error {
		if settings[setting] == "" {
			return fmt.Errorf("the setting %s takes its place; add that to pool.yaml", setting)
		}
		return nil
	})
}

// Ignored returns the row of a parameter that makes no difference to the volume. why continues "Ignored: ".
//
//go:noinline
func Ignored(name, why string) Option {
	return InTree(name, "Ignored: "+why, func(string, Values) error { return nil })
}

// Refused returns the row of a parameter with no equivalent. why gives the reason and then
// the alternative. The harmless values, such as "false", ask for nothing, and are accepted in any case.
//
//go:noinline
func Refused(name, why string, harmless ...string) Option {
	help := "Refused: " + why
	if len(harmless) > 0 {
		help = "Refused unless it is " + strings.Join(harmless, " or ") + ": " + why
	}
	return InTree(name, help, func(value string, _ Values) error {
		if slices.ContainsFunc(harmless, func(h string) bool { return lowerASCII(h) == lowerASCII(value) }) {
			return nil
		}
		return errors.New(why)
	})
}

// FindInTree returns the row of InTreeScope that key names, without regard to ASCII case.
func (table Options) FindInTree(key string) (_ Option, found bool) {
	i := slices.IndexFunc(table, func(o Option) bool { return o.inTree != nil && lowerASCII(o.Name) == lowerASCII(key) })
	if i < 0 {
		return Option{}, false
	}
	return table[i], true
}

// CheckInTree returns ErrInvalid if a pool with these settings cannot honour the value of a row from FindInTree.
func (table Options) CheckInTree(row Option, value string, settings Values) error {
	if err := row.inTree(value, table, settings); err != nil {
		return ErrInvalid.Errorf("%s: %w", row.Name, err)
	}
	return nil
}
