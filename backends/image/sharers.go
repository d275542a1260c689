package image

import (
	"errors"
	"os"
	"path/filepath"

	"stowage/backends"
	"stowage/driver/host"
)

// snapshotMode tells the image of a snapshot from one that may be written.
const snapshotMode = 0o400

// sharersDir has an empty file for each image that has been on either end of a reflink.
func (b backend) sharersDir() string { return filepath.Join(b.poolDir, "sharers") }

func (b backend) noteSharers(keys ...string) error {
	err := host.MakeDir(b.sharersDir())
	for _, key := range keys {
		err = errors.Join(err, os.WriteFile(filepath.Join(b.sharersDir(), key), nil, 0o600))
	}
	return errors.Join(err, host.Sync(b.sharersDir()))
}

// owed is space that looks free, but that volumes will take as they overwrite
// the blocks that they share. Each needs a block of its own, except that the
// last can keep the old one, unless a snapshot has that too.
func (b backend) owed() (int64, error) {
	sharers, err := host.ReadDir(b.sharersDir())
	if b.thin || err != nil {
		return 0, err
	}
	var ofVolumes, ofSnapshots []backends.Extent
	for _, sharer := range sharers {
		switch shared, isSnapshot, err := b.sharedExtents(sharer.Name()); {
		case host.IgnoreMissing(err) != nil:
			return 0, err
		case isSnapshot:
			ofSnapshots = append(ofSnapshots, shared...)
		default:
			ofVolumes = append(ofVolumes, shared...)
		}
	}
	return bytesIn(ofVolumes) - bytesIn(without(union(ofVolumes), union(ofSnapshots))), nil
}

func (b backend) sharedExtents(key string) (shared []backends.Extent, isSnapshot bool, err error) {
	// In this order, one that is just being renamed into place is not missed.
	image, err := os.Open(filepath.Join(b.DebrisDir(key), imageFile))
	if err != nil {
		if image, err = os.Open(b.Path(key, imageFile)); err != nil {
			return nil, false, err
		}
	}
	defer image.Close()
	info, err := image.Stat()
	if err != nil {
		return nil, false, err
	}
	shared, err = host.SharedExtents(image)
	return shared, info.Mode() == snapshotMode, err
}
