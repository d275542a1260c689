package cli

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/urfave/cli/v2"
	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/driver/host"
	"stowage/driver/internal/archive"
	"stowage/driver/internal/commandline"
)

type imported struct {
	Volume string `json:"volume"`
	Size   int64  `json:"size"`
	archive.Contents
}

func (i imported) Print(w io.Writer) {
	commandline.Printf(w, "made volume %q of %s: %s\n", i.Volume, backends.FormatSize(i.Size), i.Summary())
	i.PrintNotes(w)
}

func importVolume(ctx context.Context, c *cli.Context, inv invocation) (report, error) {
	r, err := importRequest(c)
	if err != nil {
		return nil, err
	}
	from, err := openSource(ctx, inv.args.Get(1), inv.pool.Dir())
	if err != nil {
		return nil, err
	}
	if r.Size == 0 {
		totals, err := from.measure(ctx)
		if err != nil {
			return nil, err
		}
		r.Size = totals.VolumeSize(inv.pool.Kind.Block && r.FSType != "xfs")
	}
	var bar progressBar
	defer bar.clear()
	result := imported{Volume: r.Name, Contents: archive.NewContents()}
	v, err := inv.engine.Fill(ctx, r, func(ctx context.Context, dir string) error {
		totals, err := from.unpack(ctx, dir, archive.Options{Progress: bar.towards(from.length), Note: result.Note})
		result.Entries, result.Bytes = totals.Entries, totals.Bytes
		if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
			return backends.ErrNoSpace.Errorf("the files do not fit in a volume of %s, or the pool's disk is full; give a larger --size: %w", backends.FormatSize(r.Size), err)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	result.Size = v.Size
	return result, nil
}

func importRequest(c *cli.Context) (r engine.Request, err error) {
	r = engine.Request{Name: c.Args().First(), Namespace: c.String("namespace"), Claim: c.String("claim")}
	if c.IsSet("size") {
		if r.Size, err = backends.ParseTypedSize(c.String("size")); err != nil {
			return r, err
		}
	}
	if c.String("fs-type") != "" {
		if r.FSType, err = backends.FSTypeOption.Parse(c.String("fs-type")); err != nil {
			return r, backends.ErrInvalid.Errorf("--fs-type: %w", err)
		}
	}
	return r, nil
}

// importSource is what import reads: a directory if dir is set, and otherwise an archive.
type importSource struct {
	dir  string
	file *os.File

	// stored is set if the archive is a regular file, which can be read twice: once to measure it, and once to unpack
	// it.
	stored *io.SectionReader

	// length is zero while it is not known.
	length int64
}

func openSource(ctx context.Context, name, poolDir string) (_ *importSource, err error) {
	s := &importSource{file: os.Stdin}
	if name != "-" {
		s.file, err = archive.Open(ctx, name, os.O_RDONLY)
	} else if term.IsTerminal(unix.Stdin) {
		return nil, backends.ErrInvalid.Errorf("- reads a tar from standard input, which is a terminal; pipe one in, or give a file")
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil, backends.ErrInvalid.Errorf("this node has no file or directory %q; give a tar, a directory, or - for standard input", name)
	} else if err != nil {
		return nil, err
	}
	switch info, err := s.file.Stat(); {
	case err != nil:
		return nil, err
	case info.IsDir():
		if s.dir, err = filepath.Abs(s.file.Name()); err == nil && host.Contains(host.FollowLinks(s.dir), host.FollowLinks(filepath.Join(poolDir, "volumes"))) {
			err = backends.ErrInvalid.Errorf("%s holds the pool itself, and so would hold its own copy; give a directory below it", s.dir)
		}
		return s, err
	case info.Mode().IsRegular():
		start, err := s.file.Seek(0, io.SeekCurrent)
		s.length = info.Size() - start
		s.stored = io.NewSectionReader(s.file, start, s.length)
		return s, err
	}
	return s, nil
}

func (s *importSource) measure(ctx context.Context) (archive.Totals, error) {
	switch {
	case s.dir != "":
		totals, err := archive.MeasureDir(ctx, s.dir)
		s.length = totals.Bytes
		return totals, err
	case s.stored != nil:
		return archive.Measure(ctx, s.stored)
	}
	return archive.Totals{}, backends.ErrInvalid.Errorf("a pipe cannot be measured before it is read; give the volume's size, such as --size 10Gi")
}

func (s *importSource) unpack(ctx context.Context, dir string, o archive.Options) (archive.Totals, error) {
	if s.dir != "" {
		return archive.Copy(ctx, s.dir, dir, o)
	}
	return archive.Unpack(ctx, s.file, dir, o)
}
