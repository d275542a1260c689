package backup

import (
	"cmp"
	"fmt"
	"io"
	"time"

	"stowage/backends"
	"stowage/driver/internal/commandline"
)

// Table is the report of backup ls.
type Table []Backup

// Print writes one row for each backup.
func (t Table) Print(w io.Writer) {
	fmt.Fprintln(w, "ID\tTAKEN\tCLAIM\tVOLUME\tPOOL\tNODE\tSIZE\tREAD FROM")
	for _, b := range t {
		source := "snapshot"
		if b.Live {
			source = "live volume"
		}
		commandline.Printf(w, "%s\t%s\t%s\t%s\t%s\t%s\t%s\t%s\n",
			b.ShortID(), b.Taken.Format(time.RFC3339), cmp.Or(b.Claim, "-"), b.Volume, b.Pool, cmp.Or(b.Node, "-"), backends.FormatSize(b.Size), source)
	}
}
