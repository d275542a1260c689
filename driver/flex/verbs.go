package flex

import (
	"context"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"stowage/backends"
	"stowage/driver/engine"
	"stowage/driver/host"
	"stowage/driver/pool"
)

// Verb describes one verb of the protocol.
type Verb struct {
	Name string

	// Args names the arguments in order, separated by spaces.
	Args    string
	Summary string

	// needsDevices marks a verb that only block backends support.
	needsDevices bool
	run          func(context.Context, *call) (Reply, error)
}

// call holds a verb's validated arguments, and the engine that will run it.
type call struct {
	pool    pool.Pool
	engine  *engine.Engine
	request engine.Request
	args    map[string]string
}

// Verbs returns all of the protocol's verbs. Any other verb is answered with NotSupported.
func Verbs() []Verb {
	return []Verb{
		{Name: "init", Summary: "Report the driver's capabilities", run: initialise},
		{Name: "provision", Args: "JSON", Summary: "Create a volume", run: provision},
		{Name: "delete", Args: "JSON", Summary: "Remove a volume and its data", run: remove},
		{Name: "mount", Args: "DIR JSON", Summary: "Mount a volume at DIR; with a size, create it if need be", run: mount},
		{Name: "unmount", Args: "DIR", Summary: "Undo mount", run: unmount},
		{Name: "attach", Args: "JSON NODE", Summary: "Make a volume's device appear on NODE, until detach", run: attach, needsDevices: true},
		{Name: "waitforattach", Args: "DEV JSON", Summary: "Report an attached volume's device; DEV may be ''", run: waitForAttach, needsDevices: true},
		{Name: "isattached", Args: "JSON NODE", Summary: "Report whether a volume is attached to NODE", run: isAttached, needsDevices: true},
		{Name: "detach", Args: "NAME NODE", Summary: "Undo attach", run: detach, needsDevices: true},
		{Name: "mountdevice", Args: "DIR DEV JSON", Summary: "Stage a volume at DIR; DEV may be ''", run: mountDevice},
		{Name: "unmountdevice", Args: "DIR", Summary: "Undo mountdevice", run: unmount},
		{Name: "expandfs", Args: "JSON DEV DIR NEW OLD", Summary: "Grow a volume and its filesystem to NEW bytes", run: expand((*engine.Engine).Grow)},
		{Name: "expandvolume", Args: "JSON DIR NEW OLD", Summary: "Grow only the storage; the next mount grows the filesystem", run: expandStorage},
	}
}

func findVerb(name string) (Verb, bool) {
	verbs := Verbs()
	i := slices.IndexFunc(verbs, func(v Verb) bool { return v.Name == name })
	if i < 0 {
		return Verb{}, false
	}
	return verbs[i], true
}

// prepare parses and validates a verb's arguments, and makes the engine. It changes nothing.
func (v Verb) prepare(p pool.Pool, args []string) (*call, error) {
	c := &call{pool: p, args: map[string]string{}}
	names := strings.Fields(v.Args)
	if len(args) != len(names) {
		return nil, backends.ErrInvalid.Errorf("usage: %s; it takes %d arguments, and got %d (JSON needs single quotes in a shell)",
			strings.TrimSpace(v.Name+" "+v.Args), len(names), len(args))
	}
	if len(names) == 0 {
		return c, nil // init, which needs no privilege
	}
	for i, name := range names {
		c.args[name] = args[i]
		if name != "JSON" && strings.HasPrefix(strings.TrimSpace(args[i]), "{") {
			return nil, backends.ErrInvalid.Errorf("usage: %s %s; there is JSON in place of %s", v.Name, v.Args, name)
		}
	}
	var secrets backends.Secrets
	if text, ok := c.args["JSON"]; ok {
		object, err := decodeObject(text)
		if err != nil {
			return nil, err
		}
		if secrets, err = parseSecrets(object); err != nil {
			return nil, err
		}
		if c.request, err = parseRequest(object, p.Kind, p.Settings); err != nil {
			return nil, err
		}
		// provision may be given NAMESPACE/NAME for an inline volume, which the engine checks.
		if err := engine.CheckName(c.request.Name); err != nil && (v.Name != "provision" || !strings.Contains(c.request.Name, "/")) {
			return nil, err
		}
	}
	var err error
	c.engine, err = engine.New(p, secrets)
	return c, err
}

// enforcesSize reports whether the pool enforces the sizes of new volumes. Finding out may touch the pool's disk, which
// must not hang init, so it returns false after a short timeout.
func enforcesSize(ctx context.Context, p pool.Pool) bool {
	const timeout = 500 * time.Millisecond
	backend, _ := p.Backend(nil)
	if _, asks := backend.(backends.QuotaEnforcer); !asks {
		return p.Kind.EnforcesSize
	}
	shortCtx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var enforces bool
	err := host.Within(shortCtx, func() error {
		enforces = p.EnforcesSize("")
		return nil
	})
	return err == nil && enforces
}

func describePool(p pool.Pool) *Pool {
	described := &Pool{Name: p.Name, Reach: p.Kind.Reach, Block: p.Kind.Block}
	backend, _ := p.Backend(nil) // it cannot fail, since finding the pool made one
	_, described.Snapshots = backend.(backends.Cloner)
	_, described.Grows = backend.(backends.Grower)
	_, described.Measures = backend.(backends.UsageReporter)
	return described
}

func initialise(ctx context.Context, c *call) (Reply, error) {
	return Reply{Pool: describePool(c.pool), Capabilities: &Capabilities{
		Attach:           c.pool.ControllerAttaches,
		FSGroup:          engine.KubeletAppliesFSGroup(c.pool),
		RequiresFSResize: true,
		SELinuxRelabel:   !c.pool.Kind.KeepsOwnership && !c.pool.Kind.KeepsLabels,
		// The kubelet measures a volume with statfs. Without an enforced size that shows the node's whole disk, and a
		// wrong figure is worse than none.
		SupportsMetrics: enforcesSize(ctx, c.pool),
	}}, nil
}

func provision(ctx context.Context, c *call) (Reply, error) {
	v, err := c.engine.Create(ctx, c.request)
	return c.volumeReply(v), err
}

func (c *call) volumeReply(v backends.Volume) Reply {
	volume := &Volume{
		Size:        v.Size,
		FSType:      v.Labels.FSType,
		Reach:       c.pool.Kind.Reach,
		Labels:      map[string]string{pool.Label: c.pool.Name, pool.Vendor + "/backend": c.pool.Kind.Name},
		Annotations: map[string]string{pool.Vendor + "/key": v.Key},
	}
	volume.Topology = map[string]string{"topology.kubernetes.io/zone": v.Zone, "topology.kubernetes.io/region": v.Region}
	maps.DeleteFunc(volume.Topology, func(_, value string) bool { return value == "" })
	if v.Labels.IsBlock() {
		volume.FSType, volume.VolumeMode = "", BlockMode
	}
	if v.OneNode {
		volume.Reach = backends.OneNode
	}
	if v.GID != 0 {
		// The kubelet adds this group to every pod that mounts the PV.
		volume.Annotations["pv.beta.kubernetes.io/gid"] = strconv.Itoa(v.GID)
	}
	return Reply{VolumeName: v.Labels.Name, Volume: volume}
}

func remove(ctx context.Context, c *call) (Reply, error) {
	return Reply{}, c.engine.Delete(ctx, c.request.FullName())
}

func mount(ctx context.Context, c *call) (Reply, error) {
	scheduleShutdown(ctx, c.pool)
	return Reply{}, c.engine.Mount(ctx, c.args["DIR"], c.request)
}

func unmount(ctx context.Context, c *call) (Reply, error) {
	return Reply{}, c.engine.Unmount(ctx, c.args["DIR"])
}

func attach(ctx context.Context, c *call) (Reply, error) {
	device, err := c.engine.Attach(ctx, c.request, c.args["NODE"])
	return Reply{Device: device}, err
}

func waitForAttach(ctx context.Context, c *call) (Reply, error) {
	device, err := c.engine.AwaitDevice(ctx, c.request.FullName())
	return Reply{Device: device}, err
}

func isAttached(ctx context.Context, c *call) (Reply, error) {
	attached, err := c.engine.IsAttached(ctx, c.request.FullName(), c.args["NODE"])
	return Reply{Attached: &attached}, err
}

func detach(ctx context.Context, c *call) (Reply, error) {
	return Reply{}, c.engine.Detach(ctx, c.args["NAME"], c.args["NODE"])
}

func mountDevice(ctx context.Context, c *call) (Reply, error) {
	scheduleShutdown(ctx, c.pool)
	return Reply{}, c.engine.Stage(ctx, c.args["DIR"], c.request)
}

func expand(grow func(e *engine.Engine, ctx context.Context, r engine.Request, dir string, size int64) error) func(context.Context, *call) (Reply, error) {
	return func(ctx context.Context, c *call) (Reply, error) {
		size, err := backends.ParseTypedSize(c.args["NEW"])
		if err != nil {
			return Reply{}, backends.ErrInvalid.Errorf("the new size: %w", err)
		}
		return Reply{}, grow(c.engine, ctx, c.request, c.args["DIR"], size)
	}
}

// expandStorage serves expandvolume. If the caller gave no directory, the reply also has the size to which the storage
// was rounded up. With a directory it does not, because the name may then be an inline volume's short name.
func expandStorage(ctx context.Context, c *call) (Reply, error) {
	reply, err := expand((*engine.Engine).GrowStorage)(ctx, c)
	if err != nil || c.args["DIR"] != "" {
		return reply, err
	}
	// Ignore an error: the growth has succeeded, even if the volume cannot be read again.
	if grown, _ := c.engine.Describe(ctx, c.request.FullName(), false); grown.Key != "" {
		reply = c.volumeReply(grown.Volume)
	}
	return reply, nil
}
