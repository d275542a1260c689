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

// Option is one row of the table from which validation, `stowage backends`
// and the docs all work.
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

	// Locates marks a setting that says where the pool's data is. A change to
	// it is accepted only once the volumes are seen to be there.
	Locates bool `json:"-"`

	// Replaces has the parameters of an in-tree plugin whose place this setting takes.
	// They are always refused; see [SameAs] and [ReplacedBy] for rows that accept them.
	Replaces []string `json:"-"`

	// Parse, if set, checks a value and returns its usual spelling.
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

	// InTreeScope is a StorageClass that was written for the in-tree plugin. See [InTree].
	InTreeScope Scope = "in-tree"
)

// Options is a table of options.
type Options []Option

// Values holds options by their names as the table spells them.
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

// Check returns a valid value in its usual spelling.
func (o Option) Check(text string) (string, error) {
	if o.Parse == nil {
		return text, nil
	}
	return o.Parse(text)
}

// Functions that return a closure are not inlined, here and in intree.go. Each row
// of each table would otherwise add a copy of the closure's code to the lite build.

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
	const least, most = 1 << 10, 64 * MiB // those of mke2fs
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

// Quote makes a user's text fit for a message: short, and with look-alike and
// invisible characters spelled out.
func Quote(text string) string {
	if len(text) > maxQuoted {
		return strconv.QuoteToASCII(text[:maxQuoted]) + "..."
	}
	return strconv.QuoteToASCII(text)
}
