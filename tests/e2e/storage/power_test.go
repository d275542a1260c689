//go:build e2e && soak

package storage

import (
	"bufio"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"stowage/tests/internal/guest"
	"stowage/tests/internal/harness"
	"stowage/tests/sandbox"
)

// bootScript defines a check for each kind of acknowledgement.
const bootScript = `mkdir disk; mount /dev/vda disk
	for pool in image dir; do printf 'name: %s\nbackend: %s\nroot: /run/disk\n' $pool $pool >$pool.yaml; done
	on() { pool=$1; shift; stowage-lite --pool $pool.yaml "$@"; }
	open() { on $1 mount $2 '{"name": "'$2'"}'; : >checked-$1-$2; }
	made() { open $1 $2; touch $2/probe; on $1 unmount $2; }
	wrote() { open $1 $2; for i in $(seq $3); do [ "$(cat $2/$i)" = "$(seq $i $((i + 999)))" ]; done; on $1 unmount $2; }
	grew() { open $1 $2; [ "$(cat $2/seed)" = seed ]; [ $(($(stat -fc '%b * %S' $2) >> 20)) -gt $(($3 - 12)) ]; on $1 unmount $2; }
`

// workScript provisions, writes and grows all at once, until the power fails.
// What it acknowledges are lines for the script of a later boot.
const workScript = `set +x
	start() { on $1 mount $2 '{"name": "'$2'", "size": "32Mi"}' >/dev/null; }
	for pool in image dir; do
		(start $pool log-$pool-$boot; cd log-$pool-$boot; for i in $(seq 500); do seq $i $((i + 999)) >$i; sync $i .; echo "ack wrote $pool log-$pool-$boot $i"; sleep 1; done) &
	done
	(for i in $(seq 500); do for pool in image dir; do
		on $pool provision '{"name": "new-'$boot-$i'", "size": "4Mi"}' >/dev/null; echo "ack made $pool new-$boot-$i"; done; done) &
	start image big-$boot; echo seed >big-$boot/seed; sync -f big-$boot
	for size in $(seq 48 16 999); do on image expandfs '{"name": "big-'$boot'"}' '' big-$boot ${size}Mi 0 >/dev/null; echo "ack grew image big-$boot $size"; done`

func TestAcknowledgedVolumesSurvivePowerLoss(t *testing.T) {
	t.Parallel()
	disk := filepath.Join(sandbox.Dir(t), "disk")
	harness.Run(t, "mkfs.ext4", "-q", disk, "8G")
	modules, drive := []string{"virtio_blk"}, []string{"-drive", "if=virtio,format=raw,file=" + disk}
	const cuts = 3
	random := rand.New(rand.NewPCG(uint64(harness.RandomSeed()), 0))
	checks := map[string]string{}
	for boot := range cuts {
		qemu := guest.Command(t, bootScript+fmt.Sprintf("boot=%d\n", boot)+workScript, modules, drive...)
		console, err := qemu.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, qemu.Start())
		var said strings.Builder
		seen, more := map[string]bool{}, 1+random.IntN(8)
		for lines := bufio.NewReader(console); ; {
			line, err := lines.ReadString('\n')
			if said.WriteString(line); err != nil {
				break
			}
			if words := strings.Fields(line); len(words) > 3 && words[0] == "ack" {
				checks[words[2]+words[3]], seen[words[1]+words[2]] = strings.Join(words[1:], " "), true
			}
			const kinds = 5
			if len(seen) == kinds {
				if more--; more == 0 {
					require.NoError(t, qemu.Process.Kill())
				}
			}
		}
		require.Error(t, qemu.Wait(), said.String())
		require.LessOrEqual(t, more, 0, said.String())
	}

	script := bootScript
	for _, check := range checks {
		script += check + "\n"
	}
	// What was cut short is whole too, or is gone.
	guest.Run(t, script+`for pool in image dir; do
			on $pool gc; for name in $(on $pool ls --quick | awk 'NR > 1 { print $1 }'); do [ -e checked-$pool-$name ] || made $pool $name; done
			[ -z "$(find disk/$pool/records disk/$pool/targets disk/$pool/staging -mindepth 1)" ]
		done
		for image in disk/image/volumes/[bl]*/image; do e2fsck -fn $image; done`, modules, drive...)
	t.Logf("%d volumes survived %d cuts", len(checks), cuts)
}
