//go:build !lite

package portworx

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"stowage/backends"
)

// volumeSpec is the API's VolumeSpec, as far as a class's parameters can set it.
type volumeSpec struct {
	Size             int64  `json:"size,omitempty"`
	Format           int    `json:"format,omitempty"`
	BlockSize        int64  `json:"block_size,omitempty"`
	Replicas         int64  `json:"ha_level,omitempty"`
	Priority         int    `json:"cos,omitempty"`
	IOProfile        int    `json:"io_profile,omitempty"`
	SnapshotInterval int64  `json:"snapshot_interval,omitempty"`
	SnapshotSchedule string `json:"snapshot_schedule,omitempty"`
	AggregationLevel int64  `json:"aggregation_level,omitempty"`
	QueueDepth       int64  `json:"queue_depth,omitempty"`
	Passphrase       string `json:"passphrase,omitempty"`
	StoragePolicy    string `json:"storage_policy,omitempty"`
	CreateOptions    string `json:"fa_create_options,omitempty"`
	CopyOnDemand     int    `json:"xattr,omitempty"`

	Shared        bool `json:"shared,omitempty"`
	SharedV4      bool `json:"sharedv4,omitempty"`
	Dedupe        bool `json:"dedupe,omitempty"`
	Encrypted     bool `json:"encrypted,omitempty"`
	Sticky        bool `json:"sticky,omitempty"`
	GroupEnforced bool `json:"group_enforced,omitempty"`
	Compressed    bool `json:"compressed,omitempty"`
	Cascaded      bool `json:"cascaded,omitempty"`
	Journal       bool `json:"journal,omitempty"`
	NoDiscard     bool `json:"nodiscard,omitempty"`
	AutoFstrim    bool `json:"auto_fstrim,omitempty"`
	FastPath      bool `json:"fp_preference,omitempty"`
	ProxyWrite    bool `json:"proxy_write,omitempty"`

	// Each of these is nil unless a parameter sets a part of it.
	ReplicaSet           *replicaSet     `json:"replica_set,omitempty"`
	Group                *group          `json:"group,omitempty"`
	IOStrategy           *ioStrategy     `json:"io_strategy,omitempty"`
	IOThrottle           *ioThrottle     `json:"io_throttle,omitempty"`
	Export               *exportSpec     `json:"export_spec,omitempty"`
	ScanPolicy           *scanPolicy     `json:"scan_policy,omitempty"`
	MountOptions         *mountOptions   `json:"mount_options,omitempty"`
	SharedV4MountOptions *mountOptions   `json:"sharedv4_mount_options,omitempty"`
	SharedV4Service      *serviceSpec    `json:"sharedv4_service_spec,omitempty"`
	SharedV4Failover     *failoverPolicy `json:"sharedv4_spec,omitempty"`
	Proxy                *proxySpec      `json:"proxy_spec,omitempty"`
}

type (
	replicaSet struct {
		Nodes []string `json:"nodes,omitempty"`
	}
	group struct {
		ID string `json:"id,omitempty"`
	}
	ioStrategy struct {
		Async    bool `json:"async_io,omitempty"`
		EarlyAck bool `json:"early_ack,omitempty"`
		Direct   bool `json:"direct_io,omitempty"`
	}
	ioThrottle struct {
		ReadIOPS       int64 `json:"read_iops,omitempty"`
		WriteIOPS      int64 `json:"write_iops,omitempty"`
		ReadMegabytes  int64 `json:"read_bw_mbytes,omitempty"`
		WriteMegabytes int64 `json:"write_bw_mbytes,omitempty"`
	}
	exportSpec struct {
		Protocol int    `json:"export_protocol,omitempty"`
		Options  string `json:"export_options,omitempty"`
	}
	scanPolicy struct {
		Trigger int `json:"trigger,omitempty"`
		Action  int `json:"action,omitempty"`
	}
	mountOptions struct {
		Options map[string]string `json:"options,omitempty"`
	}
	serviceSpec struct {
		Name string `json:"name,omitempty"`
		Type int    `json:"type,omitempty"`
	}
	failoverPolicy struct {
		Strategy int `json:"failover_strategy,omitempty"`
	}
	proxySpec struct {
		Protocol int           `json:"proxy_protocol,omitempty"`
		PureFile *pureFileSpec `json:"pure_file_spec,omitempty"`
	}
	pureFileSpec struct {
		ExportRules string `json:"export_rules,omitempty"`
	}
)

// The values of the enumeration ProxyProtocol that a class can choose.
const pureBlock, pureFile = 4, 5

// isShared reports whether many nodes can mount the volume at once.
func (s volumeSpec) isShared() bool {
	return s.Shared || s.SharedV4 || s.Proxy != nil && s.Proxy.Protocol == pureFile
}

// parameters reads a class's parameters, which their options have parsed already.
// It notes those that it has read, and the first that is wrong.
type parameters struct {
	given, unread map[string]string
	err           error
}

func (p *parameters) text(name string) string {
	delete(p.unread, name)
	return p.given[name]
}

func (p *parameters) flag(name string) bool { return p.text(name) == "true" }

// number is zero for a parameter that is not given.
func (p *parameters) number(name string) int64 { return p.parseNumber(name, p.text(name)) }

func (p *parameters) parseNumber(name, text string) int64 {
	n, err := strconv.ParseInt(cmp.Or(text, "0"), 10, 64)
	if err != nil {
		p.err = cmp.Or(p.err, fmt.Errorf("%s: %s is not a number", name, backends.Quote(text)))
	}
	return n
}

// choice returns the API's number for a parameter's value, or for the default.
func (p *parameters) choice(name, byDefault string, numbers map[string]int) int {
	text := cmp.Or(p.text(name), byDefault)
	n, known := numbers[strings.ToLower(text)]
	if !known && text != "" {
		p.err = cmp.Or(p.err, fmt.Errorf("%s: %s is not one of %s", name, backends.Quote(text), strings.Join(slices.Sorted(maps.Keys(numbers)), ", ")))
	}
	return n
}

// pairs reads KEY=VALUE and KEY, with commas between.
func (p *parameters) pairs(name string) map[string]string {
	pairs := map[string]string{}
	for pair := range strings.FieldsFuncSeq(p.text(name), func(r rune) bool { return r == ',' }) {
		key, value, hasValue := strings.Cut(pair, "=")
		if _, isRepeated := pairs[key]; isRepeated && hasValue {
			p.err = cmp.Or(p.err, fmt.Errorf("%s: %s is given twice", name, backends.Quote(key)))
		}
		pairs[key] = value
	}
	return pairs
}

// ifGiven returns a part of a spec if the class has any of its parameters, and otherwise nil.
func ifGiven[Part any](p *parameters, part Part, names ...string) *Part {
	if slices.ContainsFunc(names, func(name string) bool { return p.given[name] != "" }) {
		return &part
	}
	return nil
}

// parseSpec turns a class's parameters into a spec with no size, and labels.
// A test holds it to the results of openstorage's own parser, SpecFromOpts.
func parseSpec(given map[string]string) (volumeSpec, map[string]string, error) {
	p := &parameters{given: given, unread: maps.Clone(given)}
	priorities := map[string]int{"low": 1, "medium": 2, "high": 3}
	s := volumeSpec{
		Format:   p.choice("fs", "ext4", map[string]int{"ext4": 2, "xfs": 6}),
		Replicas: cmp.Or(p.number("repl"), 1),
		Priority: cmp.Or(p.choice("io_priority", "", priorities), p.choice("priority_io", "", priorities)),
		IOProfile: p.choice("io_profile", "auto", map[string]int{
			"sequential": 0, "random": 1, "db": 2, "db_remote": 3, "cms": 4, "sync_shared": 5, "auto": 6, "none": 7,
		}),
		CopyOnDemand:     p.choice("cow_ondemand", "true", map[string]int{"false": 0, "true": 1}),
		SnapshotInterval: p.number("snap_interval"), SnapshotSchedule: p.text("snap_schedule"), QueueDepth: p.number("queue_depth"),
		Passphrase: p.text("secret_key"), StoragePolicy: p.text("storagepolicy"), CreateOptions: p.text("createoptions"),

		Shared: p.flag("shared"), SharedV4: p.flag("sharedv4"), Dedupe: p.flag("dedupe"), Sticky: p.flag("sticky"),
		GroupEnforced: p.flag("fg"), Compressed: p.flag("compressed"), Cascaded: p.flag("cascaded"), Journal: p.flag("journal"),
		NoDiscard: p.flag("nodiscard"), FastPath: p.flag("fastpath"), ProxyWrite: p.flag("proxy_write"),
	}
	s.Encrypted = p.flag("secure") || s.Passphrase != ""
	s.AutoFstrim = cmp.Or(p.text("auto_fstrim"), given["nodiscard"]) == "true"
	if level := p.text("aggregation_level"); level == "auto" {
		s.AggregationLevel = math.MaxUint32
	} else {
		s.AggregationLevel = p.parseNumber("aggregation_level", level)
	}
	// parseBlockSize has given it the unit k or b.
	if kibibytes, ok := strings.CutSuffix(p.text("block_size"), "k"); ok {
		s.BlockSize = p.parseNumber("block_size", kibibytes) << 10
	} else {
		s.BlockSize = p.parseNumber("block_size", strings.TrimSuffix(given["block_size"], "b"))
	}
	s.readParts(p)

	labels := p.pairs("labels")
	if rack := p.text("rack"); rack != "" {
		labels["racks"] = rack
	}
	maps.Copy(labels, p.unread) // the server takes the other parameters as labels
	return s, labels, p.err
}

// readParts sets the spec's nested structures.
func (s *volumeSpec) readParts(p *parameters) {
	nodes := strings.FieldsFunc(p.text("nodes"), func(r rune) bool { return r == ',' || r == ';' })
	s.ReplicaSet = ifGiven(p, replicaSet{nodes}, "nodes")
	s.Group = ifGiven(p, group{p.text("group")}, "group")
	s.IOStrategy = ifGiven(p, ioStrategy{Async: p.flag("async_io"), EarlyAck: p.flag("early_ack"), Direct: p.flag("direct_io")}, "async_io", "early_ack", "direct_io")
	s.IOThrottle = ifGiven(p, ioThrottle{
		ReadIOPS: p.number("io_throttle_rd_iops"), WriteIOPS: p.number("io_throttle_wr_iops"),
		ReadMegabytes: p.number("io_throttle_rd_bw"), WriteMegabytes: p.number("io_throttle_wr_bw"),
	}, "io_throttle_rd_iops", "io_throttle_wr_iops", "io_throttle_rd_bw", "io_throttle_wr_bw")
	s.Export = ifGiven(p, exportSpec{
		Protocol: p.choice("export", "", map[string]int{"pxd": 1, "iscsi": 2, "nfs": 3, "custom": 4}),
		Options:  p.text("export_options"),
	}, "export", "export_options")
	s.ScanPolicy = ifGiven(p, scanPolicy{
		Trigger: p.choice("scan_policy_trigger", "", map[string]int{"none": 0, "on_mount": 1, "on_next_mount": 2}),
		Action:  p.choice("scan_policy_action", "", map[string]int{"none": 0, "scan_only": 1, "scan_repair": 2}),
	}, "scan_policy_trigger", "scan_policy_action")
	s.MountOptions = ifGiven(p, mountOptions{p.pairs("mount_options")}, "mount_options")
	s.SharedV4MountOptions = ifGiven(p, mountOptions{p.pairs("sharedv4_mount_options")}, "sharedv4_mount_options")
	s.SharedV4Service = ifGiven(p, serviceSpec{
		Name: p.text("sharedv4_svc_name"),
		Type: p.choice("sharedv4_svc_type", "", map[string]int{"nodeport": 1, "clusterip": 2, "loadbalancer": 3}),
	}, "sharedv4_svc_name", "sharedv4_svc_type")
	s.SharedV4Failover = ifGiven(p, failoverPolicy{
		p.choice("sharedv4_failover_strategy", "", map[string]int{"aggressive": 1, "normal": 2}),
	}, "sharedv4_failover_strategy")
	s.Proxy = ifGiven(p, proxySpec{
		Protocol: p.choice("backend", "", map[string]int{"pure_block": pureBlock, "pure_file": pureFile}),
		PureFile: ifGiven(p, pureFileSpec{p.text("pure_export_rules")}, "pure_export_rules"),
	}, "backend", "pure_export_rules")
}
