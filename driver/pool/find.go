package pool

import (
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"stowage/backends"
	"stowage/driver/host"
)

const maxFileSize = 64 << 10

// Search says where to look for the pool.
type Search struct {
	// Choice is --pool or STOWAGE_POOL: a file, or an installed pool's name.
	Choice string

	// Executable is argv[0].
	Executable string

	// Root, if set, overrides the root in the pool's file.
	Root string

	// PluginDir finds the kubelet's plugin directory. Find calls it if Choice is a name, and also stores it in the
	// Pool.
	PluginDir func() (string, error)
}

// Find returns the pool that Choice names, or else the one beside the executable, or else the built-in one. It never
// falls back from a file that exists but is invalid, or from a pool that this build cannot serve.
func (s Search) Find() (Pool, error) {
	file, err := s.file()
	if err != nil {
		return Pool{}, err
	}
	var p Pool
	if file == "" {
		p, err = Parse([]byte(builtInFile))
	} else {
		p, err = Load(file)
	}
	p.PluginDir = s.PluginDir
	if err == nil && s.Root != "" {
		p.Root, err = filepath.Abs(s.Root)
	}
	if err == nil {
		_, err = p.Backend(nil)
	}
	return p, err
}

func (s Search) file() (string, error) {
	if s.Choice == "" {
		// Do not resolve symbolic links: a link to the driver in a plugin directory must use that directory's pool.
		executable, _ := exec.LookPath(s.Executable)
		if executable == "" {
			return "", nil
		}
		return fileIn(filepath.Dir(executable)), nil
	}
	if info, err := os.Stat(s.Choice); !isName(s.Choice) || err == nil && !info.IsDir() {
		return s.Choice, nil
	}
	pluginDir, err := s.PluginDir()
	if err != nil {
		return "", err
	}
	if installed := fileIn(DriverDir(InstalledIn(pluginDir, s.Choice), s.Choice)); installed != "" || s.Choice == builtInName {
		return installed, nil
	}
	return "", backends.ErrInvalid.Errorf("%q is neither a file nor a pool installed in %s; give the path of its pool.yaml", s.Choice, pluginDir)
}

// InstalledIn returns [CSIOnlyDir] for a pool that is installed only there, and otherwise pluginDir.
func InstalledIn(pluginDir, name string) string {
	isIn := func(dir string) bool { _, err := os.Lstat(DriverDir(dir, name)); return err == nil }
	if !isIn(pluginDir) && isIn(CSIOnlyDir) {
		return CSIOnlyDir
	}
	return pluginDir
}

// fileIn returns the path of the pool's file in dir, or "" if no pool is installed there. An identity file alone also
// counts, so that a pool which has lost its file is an error, and is not replaced by the built-in pool.
func fileIn(dir string) string {
	file := filepath.Join(dir, FileName)
	if !host.MayExist(file) && !host.MayExist(filepath.Join(dir, IdentityFile)) {
		return ""
	}
	return file
}

// Load reads a pool's file.
func Load(file string) (Pool, error) {
	text, err := readSmall(file)
	if err != nil {
		return Pool{}, backends.ErrInvalid.Errorf("cannot read the pool: %w", err)
	}
	p, err := Parse(text)
	if err != nil {
		return Pool{}, backends.ErrInvalid.Errorf("%s: %w", file, err)
	}
	p.File = file
	return p, nil
}

func readSmall(file string) ([]byte, error) {
	f, err := os.Open(file)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(f, maxFileSize+1))
	if len(text) > maxFileSize {
		return nil, errors.New(file + " is larger than the limit of " + backends.FormatSize(maxFileSize))
	}
	return text, err
}

// NamesIn returns the names of the pools in a directory that has a NAME.yaml for each.
func NamesIn(dir string) (names []string, err error) {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if name, ok := strings.CutSuffix(entry.Name(), ".yaml"); ok && isName(name) {
			names = append(names, name)
		}
	}
	return names, err
}
