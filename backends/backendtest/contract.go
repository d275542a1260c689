package backendtest

import (
	"errors"
	"os"
	"strings"

	"github.com/stretchr/testify/require"

	"stowage/backends"
	"stowage/backends/internal/immutable"
)

// contractCases call the backend directly.
func contractCases() []testCase {
	return []testCase{
		{name: "a missing volume is not found, and can be closed and deleted", run: missingVolume},
		{name: "create can be repeated", run: repeatedCreate},
		{name: "create refuses a spec that the volume does not satisfy", run: conflictingCreate},
		{name: "labels are kept with the volume", run: labels},
		{name: "a change of labels starts from those that are stored", applies: has[backends.LabelUpdater], run: labelUpdates},
		{name: "storage keeps the first identity that it is given", applies: has[backends.Identifier], run: poolID},
		{name: "list shows the pool's volumes and no others", run: listing},
		{name: "open and close can be repeated", run: repeatedOpen},
		{name: "grow can be repeated and never shrinks", applies: has[backends.Grower], run: growth},
		{name: "one node at a time has an attached volume", applies: has[backends.Attacher], run: attachment},
		{name: "the pool's space is measured", applies: has[backends.UsageReporter], run: space},
	}
}

func missingVolume(f *fixture) {
	key := f.spec("absent").Key
	_, err := f.backend.Lookup(f.Context(), key)
	require.ErrorIs(f, err, backends.ErrNotFound)
	require.NoError(f, f.backend.Close(f.Context(), key))
	require.NoError(f, f.backend.Delete(f.Context(), key))

	f.create("absent")
	require.NoError(f, f.backend.Delete(f.Context(), key))
	require.NoError(f, f.backend.Delete(f.Context(), key))
	_, err = f.backend.Lookup(f.Context(), key)
	require.ErrorIs(f, err, backends.ErrNotFound)
}

func repeatedCreate(f *fixture) {
	first := f.create("data")
	require.GreaterOrEqual(f, first.Size, f.size)
	require.Equal(f, first, f.create("data"))
	require.Equal(f, first, f.lookup(first.Key))

	smaller := f.spec("data")
	smaller.Size--
	again, err := f.backend.Create(f.Context(), smaller)
	require.NoError(f, err)
	require.Equal(f, first, again)
}

func conflictingCreate(f *fixture) {
	v := f.create("data")
	larger, owned := f.spec("data"), f.spec("data")
	larger.Size = v.Size + 1
	owned.Labels.Owner = "shop"
	for _, s := range []backends.Spec{larger, owned} {
		_, err := f.backend.Create(f.Context(), s)
		require.ErrorIs(f, err, backends.ErrConflict)
	}
	require.Equal(f, v, f.lookup(v.Key))
}

func labels(f *fixture) {
	longest := strings.Repeat("n", 63) + "/" + strings.Repeat("Ab_.", 63) + "c/0d6b7c9e-5a41-4c0e-9f3a-2b8d1e7f6a50"
	s := f.spec(longest)
	s.Labels.Mode, s.Labels.Owner, s.Labels.Claim = "2770", "shop", "shop/"+strings.Repeat("c", 253)
	v, err := f.backend.Create(f.Context(), s)
	require.NoError(f, err)
	want := s.Labels
	want.FSType, want.FSID, want.Setup, want.Mounted = v.Labels.FSType, v.Labels.FSID, v.Labels.Setup, v.Labels.Mounted
	require.Equal(f, want, f.lookup(v.Key).Labels)
	if f.pool.Kind.Options.Has(backends.ModeOption) {
		require.Contains(f, []backends.InitState{backends.Blank, backends.Formatted}, want.Setup, "its mode is still to be applied")
	}
	require.Equal(f, f.pool.Kind.Options.Has(backends.FSTypeOption), want.FSType != "")

	want.Owner, want.Claim, want.Setup, want.Mounted, want.Growing = "bank", "", backends.Ready, true, true
	err = f.backend.Relabel(f.Context(), v.Key, want)
	isImmutable := errors.Is(err, immutable.ErrLabels)
	require.Equal(f, isImmutable, v.Labels.Mounted, "a new volume is there to be claimed, unless the claim could not be kept")
	if isImmutable {
		want, err = v.Labels, f.backend.Relabel(f.Context(), v.Key, v.Labels)
	}
	require.NoError(f, err)
	require.Equal(f, want, f.lookup(v.Key).Labels)
}

func labelUpdates(f *fixture) {
	updater, _ := f.backend.(backends.LabelUpdater)
	v := f.create("data")
	want := v.Labels
	want.Owner, want.Growing = "shop", true
	for _, change := range []func(*backends.Labels) error{
		func(l *backends.Labels) error { l.Owner = "shop"; return nil },
		func(l *backends.Labels) error { l.Growing = true; return nil },
	} {
		require.NoError(f, updater.UpdateLabels(f.Context(), v.Key, change))
	}
	refuse := func(l *backends.Labels) error { l.Owner = "bank"; return backends.ErrDenied }
	require.ErrorIs(f, updater.UpdateLabels(f.Context(), v.Key, refuse), backends.ErrDenied)
	require.Equal(f, want, f.lookup(v.Key).Labels)
	require.ErrorIs(f, updater.UpdateLabels(f.Context(), f.spec("absent").Key, refuse), backends.ErrNotFound)
}

func poolID(f *fixture) {
	identifier, _ := f.backend.(backends.Identifier)
	for _, step := range []struct{ proposal, want string }{{"", ""}, {"FIRST", "FIRST"}, {"SECOND", "FIRST"}, {"", "FIRST"}} {
		id, err := identifier.PoolID(f.Context(), step.proposal)
		require.NoError(f, err)
		require.Equal(f, step.want, id)
	}
}

func listing(f *fixture) {
	neighbour := f.pool
	neighbour.Name += "-2"
	other, err := neighbour.Backend(nil)
	require.NoError(f, err)
	theirs := backends.Spec{Key: backends.Key(neighbour.Name, "data"), Size: f.size, Labels: backends.Labels{Name: "data"}}
	_, err = other.Create(f.Context(), theirs)
	require.NoError(f, err)

	want := []backends.Volume{f.create("data"), f.create("Data"), f.create("shop/data")}
	got, err := f.backend.List(f.Context())
	require.NoError(f, err)
	require.ElementsMatch(f, want, got)
	require.NoError(f, other.Delete(f.Context(), theirs.Key))
}

func repeatedOpen(f *fixture) {
	v := f.create("data")
	var sources [2]backends.Source
	for i := range sources {
		var err error
		sources[i], err = f.backend.Open(f.Context(), v)
		require.NoError(f, err)
	}
	require.Equal(f, f.pool.Kind.Block, sources[0].Device != "")
	require.NotEqual(f, sources[0].Dir != "", sources[0].Device != "", "a source is a directory or a device")
	require.Equal(f, sources[0].Dir+sources[0].Device, sources[1].Dir+sources[1].Device)
	for _, source := range sources {
		if source.Done != nil {
			source.Done()
		}
	}
	require.NoError(f, f.backend.Close(f.Context(), v.Key))
	require.NoError(f, f.backend.Close(f.Context(), v.Key))
}

func growth(f *fixture) {
	grower, _ := f.backend.(backends.Grower)
	v := f.create("data")
	want := 2 * v.Size
	for _, size := range []int64{want, want, f.size} {
		var err error
		v, err = grower.Grow(f.Context(), v, size)
		require.NoError(f, err)
		require.Equal(f, want, v.Size)
		require.Equal(f, v, f.lookup(v.Key))
	}
}

func attachment(f *fixture) {
	attacher, _ := f.backend.(backends.Attacher)
	v, ctx := f.create("data"), f.Context()
	hostname, err := os.Hostname()
	require.NoError(f, err)
	here := backends.InstanceOf(hostname)
	holder := func() string {
		node, err := attacher.AttachedTo(ctx, v)
		require.NoError(f, err)
		return node
	}
	require.Empty(f, holder())
	_, err = attacher.AwaitDevice(ctx, v)
	require.ErrorIs(f, err, backends.ErrNotFound)

	for range 2 {
		_, err = attacher.Attach(ctx, v, here)
		require.NoError(f, err)
	}
	device, err := attacher.AwaitDevice(ctx, v)
	require.NoError(f, err)
	require.FileExists(f, device)

	_, err = attacher.Attach(ctx, v, "elsewhere")
	require.ErrorIs(f, err, backends.ErrInUse)
	require.ErrorContains(f, err, here)
	require.ErrorIs(f, f.backend.Delete(ctx, v.Key), backends.ErrInUse)
	require.NoError(f, f.backend.Close(ctx, v.Key))
	require.Equal(f, here, holder(), "Close does not undo Attach")
	require.FileExists(f, device)

	for range 2 {
		require.NoError(f, attacher.Detach(ctx, v, here))
	}
	require.Empty(f, holder())
}

func space(f *fixture) {
	reporter, _ := f.backend.(backends.UsageReporter)
	space, err := reporter.Space(f.Context())
	require.NoError(f, err)
	require.Greater(f, space.Free, f.size)
	require.GreaterOrEqual(f, space.Total, space.Free)

	tooLarge := f.spec("huge")
	tooLarge.Size = 2 * space.Total
	_, err = f.backend.Create(f.Context(), tooLarge)
	require.ErrorIs(f, err, backends.ErrNoSpace, "a UsageReporter's Create must refuse a volume that is twice the size of the pool")
}
