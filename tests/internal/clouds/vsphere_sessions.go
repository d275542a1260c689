package clouds

import (
	"github.com/vmware/govmomi/simulator"
	"github.com/vmware/govmomi/vim25/types"
)

// sessionCollector is a session's property collector, under a name that no other session has.
type sessionCollector struct {
	*simulator.PropertyCollector
	session string
}

func (c sessionCollector) Reference() types.ManagedObjectReference {
	return types.ManagedObjectReference{Type: "PropertyCollector", Value: c.session}
}

// updateEverySession lets several sessions wait for their tasks at once, as they can in vCenter, where each
// has its own default collector (govmomi, property/collector.go). govmomi's simulator subscribes them all
// under one name (simulator/property_collector.go), so only the last to start waiting would hear that its task ended.
func updateEverySession(ctx *simulator.Context, m *simulator.Method) {
	if ctx.Session == nil {
		return
	}
	switch m.Body.(type) {
	case *types.WaitForUpdatesEx:
		collector, _ := ctx.Session.Get(m.This).(*simulator.PropertyCollector)
		ctx.Map.AddHandler(sessionCollector{collector, ctx.Session.Key})
	case *types.Logout:
		ctx.Map.RemoveHandler(sessionCollector{session: ctx.Session.Key})
	}
}
