package backends

import (
	"fmt"
	"math/big"
	"strconv"
	"strings"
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
	bytes, ok := parseQuantity(text)
	switch {
	case !ok:
		return 0, notASize(text)
	case bytes.Sign() <= 0:
		return 0, ErrInvalid.Errorf("%s is not a size; it must be more than zero, such as 1Gi", Quote(text))
	case bytes.Cmp(big.NewRat(MaxSize, 1)) > 0:
		return 0, ErrInvalid.Errorf("%s is more than the limit of %s", Quote(text), FormatSize(MaxSize))
	}
	size := new(big.Int).Quo(bytes.Num(), bytes.Denom()).Int64()
	if !bytes.IsInt() {
		size++
	}
	return size, nil
}

// parseQuantity parses a Kubernetes quantity, except for the fractional suffixes: 500m is always a mistyped 500Mi.
// Kubernetes' own parser is not used because its CBOR and JSON libraries would add to the size and the start-up time of
// every call.
func parseQuantity(text string) (*big.Rat, bool) {
	units := map[string]int64{
		"": 1, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15, "E": 1e18,
		"Ki": 1 << 10, "Mi": 1 << 20, "Gi": 1 << 30, "Ti": 1 << 40, "Pi": 1 << 50, "Ei": 1 << 60,
	}
	suffix := strings.TrimLeft(text, "+-.0123456789")
	number := strings.TrimSuffix(text, suffix)
	unit, ok := units[suffix]
	// Limit the exponent's length, because big.Rat computes the power of 10 in full.
	if !ok && len(suffix) <= len("e+99") && (suffix[0] == 'e' || suffix[0] == 'E') {
		_, err := strconv.Atoi(suffix[1:])
		number, unit, ok = text, 1, err == nil
	}
	if !ok || len(text) > maxQuoted {
		return nil, false
	}
	value, ok := new(big.Rat).SetString(number)
	if !ok {
		return nil, false
	}
	return value.Mul(value, big.NewRat(unit, 1)), true
}

// ParseTypedSize is ParseSize for a size that a person typed. It refuses a bare number below 1 MiB, whose unit has most
// likely been forgotten.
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
