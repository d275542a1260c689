package trees

import (
	"crypto/rand"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
)

// UniformFile returns the path of the nth file that Uniform writes.
func UniformFile(dir string, n int) string {
	return filepath.Join(dir, strconv.Itoa(n/1000), strconv.Itoa(n))
}

// Uniform writes files of one size, with random data, a thousand to a directory.
func Uniform(t testing.TB, dir string, count, size int) {
	data := make([]byte, size)
	for n := range count {
		path := UniformFile(dir, n)
		if n%1000 == 0 {
			require.NoError(t, os.Mkdir(filepath.Dir(path), 0o755))
		}
		_, _ = rand.Read(data)
		require.NoError(t, os.WriteFile(path, data, 0o644))
	}
}
