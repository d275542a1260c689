package agent

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"stowage/backends"
	"stowage/driver/flex"
)

func TestEachVolumeHasItsOwnMomentInThePeriod(t *testing.T) {
	start := time.Date(2030, time.January, 1, 0, 0, 0, 0, time.UTC)
	s, byHour := newSchedule("node1/p"), map[int]int{}
	s.every = 6 * time.Hour
	for i := range 600 {
		volume := fmt.Sprint("v", i)
		s.track([]string{volume}, start)
		require.WithinRange(t, s.due(volume), start, start.Add(time.Hour))

		s.last[volume] = start
		due := s.due(volume)
		byHour[due.Hour()]++
		s.last[volume] = due.Add(time.Minute) // a late start does not move the next one
		require.Equal(t, due.Add(s.every), s.due(volume))

		s.failed(volume, due.Add(s.every))
		require.Equal(t, due.Add(s.every+15*time.Minute), s.due(volume))
	}
	for hour := range 6 {
		require.InDelta(t, 100, byHour[hour], 30)
	}
}

func TestOneNodeBacksUpASharedVolume(t *testing.T) {
	mounted, elsewhere, idle := volumeUsage{AttachedTo: "a", Mounts: make([]json.RawMessage, 1)}, volumeUsage{AttachedTo: "a"}, volumeUsage{}
	require.True(t, mounted.isBackedUpHere(backends.OneNode, false, false))
	require.False(t, elsewhere.isBackedUpHere(backends.OneNode, true, true))
	require.True(t, idle.isBackedUpHere(backends.OneNode, true, true))
	require.False(t, idle.isBackedUpHere(backends.OneNode, true, false))
	require.False(t, idle.isBackedUpHere(backends.OneNode, false, true))
	require.False(t, mounted.isBackedUpHere(backends.ManyNodes, false, false))
	require.True(t, idle.isBackedUpHere(backends.ManyNodes, true, false))
}

func TestWhichVolumesAreBackedUp(t *testing.T) {
	var objects []runtime.Object
	for name, setting := range map[string]string{"plain": "", "out": "False", "live": "live", "slip": "flase", "released": ""} {
		claim := newClaim(name, "1Mi")
		claim.Spec.VolumeName, claim.Annotations = name+".p", map[string]string{backupAnnotation: setting}
		pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: name + ".p", Annotations: map[string]string{ProvisionedByAnnotation: "stowage-p"}}}
		pv.Spec.ClaimRef = claimReference(claim)
		if objects = append(objects, pv); name != "released" {
			objects = append(objects, claim)
		}
	}
	f := newFixture(t, backends.OwnNode, `echo '[{"name": "plain.p", "claim": "former/owner"}, {"name": "out.p"}, {"name": "live.p"}, {"name": "slip.p"}, {"name": "released.p"},
		{"name": "orphan.p", "claim": "shop/orphan"}, {"name": "app/state"}, {"name": "app/scratch/uid"}]'`, objects...)
	b := &poolBackups{provisioner: f.provisioner, schedule: newSchedule("")}
	b.refreshTargets(t.Context())
	require.Equal(t, []backupTarget{
		{volume: "plain.p", claim: "shop/plain"}, {volume: "live.p", claim: "shop/live", isLive: true}, {volume: "slip.p", claim: "shop/slip"}, {volume: "app/state"},
	}, b.targets)
	require.Contains(t, <-f.events.Events, "BackupAnnotationIgnored")

	f.Client = nil
	b.refreshTargets(t.Context())
	for _, d := range b.targets {
		require.Equal(t, d.volume != "app/state", d.isBlocked, d.volume)
	}
}

func TestAFailedBackupOrPruneIsReportedAndIsNoSuccess(t *testing.T) {
	f := newFixture(t, backends.OwnNode, `echo '[{"name": "app/state"}]'`)
	f.DaemonSet.Programs = t.TempDir()
	driverSays := func(script string) {
		require.NoError(t, os.WriteFile(filepath.Join(f.DaemonSet.Programs, "stowage"), []byte("#!/bin/sh\n"+script), 0o755))
	}
	b := &poolBackups{provisioner: f.provisioner, schedule: newSchedule("")}
	b.every, b.seen["app/state"] = time.Hour, time.Now().Add(-time.Hour)

	driverSays(failing(flex.NotFound))
	b.prune(t.Context())
	require.Empty(t, f.events.Events, "there is no repository yet")

	driverSays(failing(flex.Unavailable))
	b.backUp(t.Context(), "app/state")
	require.Regexp(t, "BackupFailed .*app/state.*as it was told", <-f.events.Events)
	require.Empty(t, b.last)
	require.True(t, b.due("app/state").After(time.Now()))
	b.prune(t.Context())
	require.Contains(t, <-f.events.Events, "BackupPruneFailed")

	driverSays(`echo '[{"pool": "p", "node": "node1", "volume": "app/state", "taken": "2001-01-01T00:00:00Z"},
		{"pool": "p", "node": "node2", "volume": "app/state", "taken": "2002-01-01T00:00:00Z"}]'`)
	b.refreshTargets(t.Context())
	require.Equal(t, 2001, b.last["app/state"].Year(), "another node's volume of that name does not count")
}

func TestAClockThatWasAheadDelaysNoBackup(t *testing.T) {
	s, now := newSchedule(""), time.Now()
	ahead := now.AddDate(0, 1, 0)
	s.every, s.last["v"], s.seen["v"], s.retry["v"], s.pruned = 6*time.Hour, ahead, ahead, ahead, ahead
	s.track([]string{"v"}, now)
	require.WithinRange(t, s.due("v"), now, now.Add(time.Hour))
	require.True(t, s.pruneDue().Before(now.Add(time.Hour)))
}
