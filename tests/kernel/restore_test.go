package kernel

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAnInlineVolumeIsRolledBackAndRestoredForItsPod(t *testing.T) {
	d := newDriver(t, "backend: image\ninline: {namespaces: [app, shop], maxSize: 20Mi, maxTotal: 30Mi}\n")
	pod, restore := fromPod("app", "state", "size", "16Mi"), named("app/state", "fromSnapshot", "monday")
	d.rewrite(pod, "precious")
	d.Text("snapshot", "create", "app/state", "monday")
	d.rewrite(pod, "recent")
	require.Contains(t, d.Fails("Conflict", "provision", restore), "snapshot rollback")
	d.Text(rollBack...)
	d.requireContent(pod, "precious")

	lookalike := named("state", "namespace", "app", "fromSnapshot", "monday")
	require.Contains(t, d.Fails("Conflict", "provision", lookalike), `"name": "app/state"`)
	d.Text("rm", "app/state")
	require.Contains(t, d.Fails("Conflict", "provision", lookalike), `"name": "app/state"`)
	d.Fails("Denied", "provision", named("app/state", "fromSnapshot", "monday", "size", "24Mi"))
	d.Fails("Denied", "provision", named("bank/state", "fromSnapshot", "monday"))
	d.Fails("Invalid", "provision", named("app/state", "fromSnapshot", "monday", "namespace", "shop"))
	d.Fails("Invalid", "provision", named("app/state", "size", "16Mi"))
	for _, name := range []string{"app/state/uid", "app/a.b", "app/", "/state", "../state"} {
		d.Fails("Invalid", "provision", named(name, "fromSnapshot", "monday"))
	}
	require.Empty(t, d.Names())

	for range 2 {
		d.OK("provision", restore)
	}
	d.requireContent(pod, "precious")
	d.Fails("NoSpace", "provision", named("shop/state", "fromSnapshot", "monday"))
	d.Text("rm", "app/state")
	d.OK("provision", named("shop/state", "fromSnapshot", "monday"))
	require.Equal(t, "shop", d.Describe("shop/state").Owner)
}

func TestASnapshotRemembersItsClaimAndACopyDoesNot(t *testing.T) {
	d := newDriver(t, imagePool)
	d.OK("provision", named("pvc-1.local", "size", "4Mi", "kubernetes.io/claim", "shop/db"))
	d.Text("snapshot", "create", "pvc-1.local", "monday")
	d.OK("delete", named("pvc-1.local"))
	require.Regexp(t, `monday +pvc-1.local .* shop/db\n`, d.Text("snapshot", "ls"))
	d.OK("provision", named("copy", "fromSnapshot", "monday"))
	require.Empty(t, d.Describe("copy").Claim)
}
