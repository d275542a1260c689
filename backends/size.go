package backends

import (
	"fmt"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/api/resource"
)

// Units, and the largest size that is accepted anywhere.
const (
	MiB     int64 = 1 << 20
	GiB     int64 = 1 << 30
	MaxSize int64 = 1 << 50
)

// ParseSize reads a positive Kubernetes quantity as bytes.
func ParseSize(text string) (int64, error) {
	text = strings.TrimSpace(text)
	// ParseQuantity computes 10 to whatever power it is given.
	if e := strings.IndexAny(text, "eE"); len(text) > maxQuoted || e >= 0 && len(text[e:]) > len("e+99") {
		return 0, notASize(text)
	}
	q, err := resource.ParseQuantity(text)
	switch {
	case err != nil, strings.HasSuffix(text, "m"), strings.HasSuffix(text, "u"), strings.HasSuffix(text, "n"):
		return 0, notASize(text)
	case q.Sign() <= 0:
		return 0, ErrInvalid.Errorf("%s is not a size; it must be more than zero, such as 1Gi", Quote(text))
	case q.CmpInt64(MaxSize) > 0:
		return 0, ErrInvalid.Errorf("%s is more than the limit of %s", Quote(text), FormatSize(MaxSize))
	}
	return q.Value(), nil
}

// ParseTypedSize is ParseSize for what a person wrote, where a small bare
// number means that the unit was forgotten.
func ParseTypedSize(text string) (int64, error) {
	size, err := ParseSize(text)
	if _, notBare := strconv.ParseFloat(strings.TrimSpace(text), 64); err == nil && notBare == nil && size < MiB {
		return 0, ErrInvalid.Errorf("%[1]s has no unit, and so means bytes; write %[1]sMi or %[1]sGi", strings.TrimSpace(text))
	}
	return size, err
}

func notASize(text string) error {
	unit := strings.TrimLeft(text, "0123456789.")
	number := strings.TrimSuffix(text, unit)
	letter := strings.ToUpper(strings.TrimRight(strings.TrimSpace(unit), "iIbB"))
	if number != "" && len(text) <= maxQuoted && (letter == "M" || letter == "G" || letter == "T") {
		return ErrInvalid.Errorf("%s is not a size; write %[2]s%[3]s (powers of 1000) or %[2]s%[3]si (powers of 1024)", Quote(text), number, letter)
	}
	return ErrInvalid.Errorf("%s is not a size; write a number and a unit, such as 512Mi or 10G", Quote(text))
}

// RoundUp returns the least multiple of unit that holds size.
func RoundUp(size, unit int64) int64 { return (size + unit - 1) / unit * unit }

// FormatSize writes bytes for people, to one decimal place.
func FormatSize(bytes int64) string {
	value, unit := float64(bytes), ""
	for _, larger := range []string{"Ki", "Mi", "Gi", "Ti", "Pi"} {
		if value < 1024 {
			break
		}
		value, unit = value/1024, larger
	}
	return strings.TrimSuffix(fmt.Sprintf("%.1f", value), ".0") + unit
}
