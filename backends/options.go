package backends

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/xrash/smetrics"
)

// Option is one row of a backend's option table. That table drives validation, `stowage backends` and the docs.
type Option struct {
	Name    string `json:"name"`
	Scope   Scope  `json:"scope"`
	Default string `json:"default,omitempty"`
	Help    string `json:"help"`

	// Required marks a setting that a pool must have.
	Required bool `json:"required,omitempty"`

	// List marks a setting with several values. Parse checks each, and the
	// backend gets them joined by commas.
	List bool `json:"list,omitempty"`

	// Locates marks a setting that says where the pool's data is. The installer accepts a change to it only if it finds
	// the pool's volumes at the new place.
	Locates bool `json:"-"`

	// Replaces lists parameters of an in-tree plugin that this setting replaces. They are always refused, with a
	// pointer to this setting. See [SameAs] and [ReplacedBy] for rows that accept such parameters.
	Replaces []string `json:"-"`

	// Parse, if set, validates a value and returns its canonical form.
	Parse func(string) (string, error) `json:"-"`

	inTree inTreeCheck
}

// Scope says who may set an option.
type Scope string

// The scopes.
const (
	PoolScope  Scope = "pool"  // under settings in pool.yaml
	ClassScope Scope = "class" // a StorageClass, a PV or root at a shell
	PodScope   Scope = "pod"   // those, and the author of an inline volume

	// InTreeScope is for the parameters of a StorageClass that was written for the in-tree plugin. See [InTree].
	InTreeScope Scope = "in-tree"
)

// Options is a table of options.
type Options []Option

// Values maps option names, spelled as in the table, to their values.
type Values map[string]string

// Options that the engine applies for every backend that lists them.
var (
	FSTypeOption = Option{
		Name: "fsType", Scope: PodScope, Default: "ext4", Parse: parseFSType,
		Help: "The filesystem: ext4 or xfs",
	}
	BytesPerInodeOption = Option{
		Name: "bytesPerInode", Scope: ClassScope, Parse: parseBytesPerInode,
		Help: "For ext4: one inode, and so one file, for each so many bytes, from 1Ki to 64Mi. The usual ratio is 16Ki",
	}
	ModeOption = Option{
		Name: "mode", Scope: PodScope, Default: "0777", Parse: parseMode,
		Help: "The mode of a new volume's top directory, in octal",
	}

	// RecursiveFSGroupOption is for a backend that has [Kind.KeepsOwnership].
	RecursiveFSGroupOption = Option{
		Name: "recursiveFSGroup", Scope: PoolScope, Default: "false", Parse: ParseBool,
		Help: "Let the kubelet give every file of a volume to a pod's fsGroup, and not only the top directory",
	}
)

// Find returns the option that key names, without regard to ASCII case. The
// error for an unknown key names the nearest valid one. For the rows of InTreeScope, see FindInTree.
func (table Options) Find(key string) (Option, error) {
	folded := lowerASCII(key)
	if i := slices.IndexFunc(table, func(o Option) bool { return o.inTree == nil && lowerASCII(o.Name) == folded }); i >= 0 {
		return table[i], nil
	}
	if row, found := table.FindInTree(key); found {
		return Option{}, ErrInvalid.Errorf("%s is only for a StorageClass of the in-tree plugin (%s); remove it", Quote(key), row.Help)
	}
	for _, o := range table {
		if slices.ContainsFunc(o.Replaces, func(old string) bool { return lowerASCII(old) == folded }) {
			return Option{}, ErrInvalid.Errorf("%s was a parameter of the in-tree plugin; remove it, and use the setting %s in pool.yaml", Quote(key), o.Name)
		}
	}
	if len(table) == 0 {
		return Option{}, ErrInvalid.Errorf("unknown key %s; there are no valid keys here", Quote(key))
	}
	folded = folded[:min(len(folded), maxQuoted)]
	distance := func(o Option) int { return smetrics.WagnerFischer(folded, lowerASCII(o.Name), 1, 1, 2) }
	nearest := slices.MinFunc(table, func(a, b Option) int { return distance(a) - distance(b) })
	return Option{}, ErrInvalid.Errorf("unknown key %s; the nearest valid one is %q", Quote(key), nearest.Name)
}

// Has reports whether the table has an option.
func (table Options) Has(o Option) bool {
	return slices.ContainsFunc(table, func(row Option) bool { return row.Name == o.Name })
}

// DefaultText is the default as a table shows it.
func (o Option) DefaultText() string {
	if o.Required {
		return "required"
	}
	return cmp.Or(o.Default, "-")
}

// Check validates a value and returns its canonical form.
func (o Option) Check(text string) (string, error) {
	if o.Parse == nil {
		return text, nil
	}
	return o.Parse(text)
}

// The functions that return a closure, here and in intree.go, are marked go:noinline. Otherwise each row of each option
// table would add a copy of the closure's code to the lite build.

// ParseBool is the Parse of an option that is "true" or "false".
func ParseBool(text string) (string, error) {
	switch lowerASCII(text) {
	case "true", "yes", "on", "1":
		return "true", nil
	case "false", "no", "off", "0":
		return "false", nil
	}
	return "", fmt.Errorf("%s is neither true nor false", Quote(text))
}

// Word returns the Parse of an option that is a name in the storage, and so
// must not be taken for a flag or a path. It allows letters, digits and also.
//
//go:noinline
func Word(also string) func(string) (string, error) {
	const maxLength = 253
	return func(text string) (string, error) {
		alphabet := "abcdefghijklmnopqrstuvwxyz0123456789" + also
		if text == "" || len(text) > maxLength || strings.ContainsAny(text[:1], "-.") || strings.Trim(lowerASCII(text), alphabet) != "" {
			return "", fmt.Errorf("%s must be up to %d letters, digits and any of %q, and not start with '-' or '.'", Quote(text), maxLength, also)
		}
		return text, nil
	}
}

// OneOf returns the Parse of an option that has one of a few values.
//
//go:noinline
func OneOf(values ...string) func(string) (string, error) {
	return func(text string) (string, error) {
		if !slices.Contains(values, lowerASCII(text)) {
			return "", fmt.Errorf("%s is not one of %s", Quote(text), strings.Join(values, ", "))
		}
		return lowerASCII(text), nil
	}
}

// Between returns the Parse of an option that is a whole number.
//
//go:noinline
func Between(least, most int) func(string) (string, error) {
	return func(text string) (string, error) {
		n, err := strconv.Atoi(text)
		if err != nil || n < least || n > most {
			return "", fmt.Errorf("%s is not a whole number from %d to %d", Quote(text), least, most)
		}
		return strconv.Itoa(n), nil
	}
}

func parseFSType(text string) (string, error) {
	switch fsType := lowerASCII(text); fsType {
	case "", "ext4", "xfs":
		return fsType, nil
	}
	return "", fmt.Errorf("%s is not a supported filesystem; use ext4 or xfs", Quote(text))
}

func parseBytesPerInode(text string) (string, error) {
	const least, most = 1 << 10, 64 * MiB // the limits of mke2fs
	bytes, err := ParseSize(text)
	if err != nil || bytes < least || bytes > most {
		return "", fmt.Errorf("%s is not a size from 1Ki to 64Mi, such as 4096 or 4Ki", Quote(text))
	}
	return strconv.FormatInt(bytes, 10), nil
}

func parseMode(text string) (string, error) {
	mode, err := strconv.ParseUint(strings.TrimPrefix(text, "0o"), 8, 12)
	if err != nil || len(text) < len("750") {
		return "", errors.New(Quote(text) + " is not a mode; use three or four octal digits, such as 0750")
	}
	return fmt.Sprintf("%04o", mode), nil
}

const maxQuoted = 64

// Quote quotes a user's text for an error message. It truncates long text, and escapes invisible and non-ASCII
// characters so that look-alikes can be told apart.
func Quote(text string) string {
	if len(text) > maxQuoted {
		return strconv.QuoteToASCII(text[:maxQuoted]) + "..."
	}
	return strconv.QuoteToASCII(text)
}
