package image

import (
	"errors"
	"os"
	"path/filepath"

	"stowage/backends"
	"stowage/driver/host"
)

// snapshotMode is the file mode that tells a snapshot's image from a volume's, which may be written.
const snapshotMode = 0o400

// sharersDir holds an empty file for each image that has been the source or the target of a reflink.
func (b backend) sharersDir() string { return filepath.Join(b.poolDir, "sharers") }

// markShared records, durably, that the images with these keys may share blocks.
func (b backend) markShared(keys ...string) error {
	err := host.MakeDir(b.sharersDir())
	for _, key := range keys {
		err = errors.Join(err, os.WriteFile(filepath.Join(b.sharersDir(), key), nil, 0o600))
	}
	return errors.Join(err, host.Sync(b.sharersDir()))
}

// copyOnWriteSpace returns the space that looks free, but that volumes will need as they overwrite shared blocks. Each
// volume that shares a block needs a new one, except the last, which can overwrite the block in place unless a
// snapshot shares it too.
func (b backend) copyOnWriteSpace() (int64, error) {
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

// sharedExtents returns the places on the disk that an image shares with others.
func (b backend) sharedExtents(key string) (shared []backends.Extent, isSnapshot bool, err error) {
	// Look in the draft's directory first, so that an image which is being renamed into place is not missed.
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
