package catalog

import (
	"fmt"
	"strconv"
	"strings"

	"stowage/backends"
)

// KeepFreeOption is the setting that ParseMargin reads.
func KeepFreeOption(byDefault string) backends.Option {
	return backends.Option{
		Name: "keepFree", Scope: backends.PoolScope, Default: byDefault,
		Help: "Space on the pool's filesystem that volumes are never given: a percentage or a size",
		Parse: func(text string) (string, error) {
			_, err := ParseMargin(text)
			return text, err
		},
	}
}

// Margin is the setting keepFree. One of its fields is zero.
type Margin struct {
	percent float64
	bytes   int64
}

// ParseMargin reads a percentage or a size.
func ParseMargin(text string) (Margin, error) {
	if number, ok := strings.CutSuffix(text, "%"); ok {
		percent, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
		if err == nil && percent >= 0 && percent < 100 {
			return Margin{percent: percent}, nil
		}
		return Margin{}, fmt.Errorf("%s is not a percentage from 0%% to below 100%%", backends.Quote(text))
	}
	if text == "0" {
		return Margin{}, nil
	}
	bytes, err := backends.ParseTypedSize(text)
	if err != nil {
		return Margin{}, fmt.Errorf("%w, or a percentage such as 10%%", err)
	}
	return Margin{bytes: bytes}, nil
}

// Of returns the margin in bytes on a filesystem of this size.
func (m Margin) Of(total int64) int64 {
	return m.bytes + int64(float64(total)*m.percent/100)
}

// NoRoom returns the error for a node-local pool that has less free space than is needed.
func (c Catalog) NoRoom(need int64, space backends.Space, keepFree Margin) error {
	return backends.ErrNoSpace.Errorf("%s is needed, but the pool has only %s to give, after keepFree's %s; free space in %s, ask for less, or lower keepFree",
		backends.FormatSize(need), backends.FormatSize(max(space.Free, 0)), backends.FormatSize(keepFree.Of(space.Total)), c.Dir)
}
