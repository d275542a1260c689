package catalog

import (
	"errors"
	"io/fs"
	"os"

	"stowage/driver/host"
)

// nextEntryFile holds a volume's entry whenever entryFile is missing, in a catalogue with RenameUnlinks.
//
// An SMB server refuses a rename over a file that any of its clients has open. Linux then removes
// that file and tries again, which fails too until the file is closed. So the new entry is
// first stored whole under this name, and is kept if the rename fails.
const nextEntryFile = "volume.next.json"

func (c Catalog) readEntry(key string, entry *Entry) error {
	err := host.ReadDocument(c.Path(key, entryFile), entry)
	if c.RenameUnlinks && errors.Is(err, fs.ErrNotExist) {
		if nextErr := host.ReadDocument(c.Path(key, nextEntryFile), entry); !errors.Is(nextErr, fs.ErrNotExist) {
			return nextErr
		}
	}
	return err
}

// replaceEntry is Write for a volume that exists. The caller has the volume's lock.
func (c Catalog) replaceEntry(key string, entry Entry) error {
	if !c.RenameUnlinks {
		return Write(c.Path(key, ""), entry)
	}
	current, next := c.Path(key, entryFile), c.Path(key, nextEntryFile)
	// If next is the only copy, it must be moved into place before it is replaced.
	_, err := os.Lstat(current)
	if errors.Is(err, fs.ErrNotExist) {
		err = os.Rename(next, current)
	}
	if err != nil {
		return err
	}
	if err := host.WriteDocument(next, &entry); err != nil {
		return err
	}
	if err := os.Rename(next, current); err != nil {
		return err
	}
	return host.Sync(c.Path(key, ""))
}
