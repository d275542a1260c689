package portworx

import (
	"fmt"
	"math"
	"strconv"
	"strings"

	"stowage/backends"
)

// tokenSecretName names the Secret in which the server finds the token of a request that has none.
const tokenSecretName = "openstorage.io/auth-secret-name"

// specOptions are the parameters that go into a volume's spec and labels: see parseSpec. They are checked
// more strictly than by openstorage, which turns a misspelt key into a label, and a malformed number into zero.
func specOptions() (options backends.Options) {
	priority, count := backends.OneOf("low", "medium", "high"), backends.Between(0, math.MaxInt32)
	for _, row := range []struct {
		name  string
		parse func(string) (string, error)
		help  string
	}{
		{"fs", backends.FSTypeOption.Parse, "Another name for fsType"},
		{"repl", backends.Between(1, 3), "The number of replicas"},
		{"shared", backends.ParseBool, "Let many nodes mount it at once"},
		{"sharedv4", backends.ParseBool, "The same, over NFS"},
		{"sharedv4_svc_type", nil, "The Service before that NFS server: ClusterIP, NodePort or LoadBalancer"},
		{"sharedv4_svc_name", nil, "Its name"},
		{"sharedv4_external_access", backends.ParseBool, "Let machines outside the cluster use it"},
		{"sharedv4_failover_strategy", backends.OneOf("normal", "aggressive"), "normal or aggressive"},
		{"sharedv4_mount_options", nil, "The options of its NFS clients"},
		{"export", backends.OneOf("pxd", "nfs", "iscsi", "custom"), "The protocol of the export"},
		{"export_options", nil, "The options of the export"},
		{"mount_options", nil, "The options with which the server mounts it"},
		{"io_priority", priority, "low, medium or high"},
		{"priority_io", priority, "Another name for io_priority"},
		{"io_profile", nil, "Such as db or sequential"},
		{"io_throttle_rd_iops", count, "The most reads in a second"},
		{"io_throttle_wr_iops", count, "The most writes in a second"},
		{"io_throttle_rd_bw", count, "The most megabytes read in a second"},
		{"io_throttle_wr_bw", count, "The most megabytes written in a second"},
		{"block_size", parseBlockSize, "Such as 4k. A bare number is KiB if it is below 512, and otherwise bytes"},
		{"queue_depth", backends.Between(1, 256), "The device's queue depth"},
		{"aggregation_level", backends.OneOf("auto", "0", "1", "2", "3"), "The number of replica sets to stripe across, or auto"},
		{"snap_interval", backends.Between(0, 1<<20), "Minutes between snapshots"},
		{"snap_schedule", nil, "A schedule of snapshots"},
		{"journal", backends.ParseBool, "Use the journal device"},
		{"nodiscard", backends.ParseBool, "Ignore discards"},
		{"auto_fstrim", backends.ParseBool, "Have the server trim it. By default, as nodiscard"},
		{"compressed", backends.ParseBool, "Compress it"},
		{"dedupe", backends.ParseBool, "Deduplicate it"},
		{"cascaded", backends.ParseBool, "Make it a cascaded volume"},
		{"async_io", backends.ParseBool, "Use asynchronous I/O on the backing storage"},
		{"direct_io", backends.ParseBool, "Use direct I/O there"},
		{"early_ack", backends.ParseBool, "Acknowledge writes early"},
		{"cow_ondemand", backends.ParseBool, "Copy on write only when that is needed"},
		{"fastpath", backends.ParseBool, "Prefer the fast path"},
		{"proxy_write", backends.ParseBool, "Replicate writes through a proxy"},
		{"scan_policy_trigger", nil, "When the server checks its filesystem, such as on_mount"},
		{"scan_policy_action", nil, "What it then does, such as scan_repair"},
		{"secure", backends.ParseBool, "Encrypt it with the cluster's key"},
		{"secret_key", nil, "Encrypt it with the key of this name in Portworx's store of secrets"},
		{"sticky", backends.ParseBool, "Have the server refuse to delete it"},
		{"nodes", nil, "The nodes for its replicas"},
		{"regions", nil, "The regions for its replicas"},
		{"zones", nil, "The zones for its replicas"},
		{"racks", nil, "The racks for its replicas"},
		{"rack", nil, "Another name for racks"},
		{"best_effort_location_provisioning", backends.OneOf("true"), "Take those places as wishes; it can only be true"},
		{"placement_strategy", nil, "The name of a VolumePlacementStrategy"},
		{"storagepolicy", nil, "The name of a storage policy"},
		{"group", nil, "A group whose volumes are kept apart"},
		{"fg", backends.ParseBool, "Enforce the group"},
		{"backend", backends.OneOf("pure_block", "pure_file"), "pure_block or pure_file, for a volume on a FlashArray or a FlashBlade"},
		{"pure_export_rules", nil, "The export rules of a FlashBlade's volume"},
		{"createoptions", nil, "Options for making the filesystem of a FlashArray's volume"},
		{"labels", nil, "More labels, as KEY=VALUE with commas between. Any other key that Portworx reads can go here"},
	} {
		options = append(options, backends.Option{Name: row.name, Scope: backends.ClassScope, Parse: row.parse, Help: row.help})
	}
	return options
}

// inTreeOptions are the in-tree plugin's parameters that Stowage refuses or replaces.
func inTreeOptions() backends.Options {
	const proxy = "a proxy volume shows files that exist, and Stowage gives a new volume's top directory a mode; make it with pxctl, and use a PV with the option existing"
	return backends.Options{
		backends.ReplacedBy(tokenSecretName, "tokenFile"),
		backends.ReplacedBy("openstorage.io/auth-secret-namespace", "tokenFile"),
		backends.Refused("parent", "the server ignores it in a request to create; give the claim a dataSource"),
		backends.Refused("scale", "it makes a volume for each Docker container; use a StatefulSet's volumeClaimTemplates", "0", "1"),
		backends.Refused("force_unsupported_fs_type", "the filesystem is ext4 or xfs; remove it", "false"),
		backends.Refused("pure_vol_name", "every claim of the class would have that one name; make the volume with pxctl, and use a PV with the option existing"),
		backends.Refused("proxy_endpoint", proxy),
		backends.Refused("proxy_nfs_exportpath", "it goes with proxy_endpoint; use a PV with the option existing"),
		backends.Refused("proxy_nfs_subpath", "it goes with proxy_endpoint; use a PV with the option existing"),
	}
}

// parseBlockSize always gives a unit. Kubernetes documented a bare number as KiB, and openstorage takes one for GiB.
func parseBlockSize(text string) (string, error) {
	const least, most = 512, backends.MiB
	digits := strings.TrimRight(text, "bBiIkKmM ")
	number, err := strconv.ParseUint(digits, 10, 32)
	unit := strings.ToLower(strings.TrimSpace(text[len(digits):]))
	if unit == "" && number < least {
		unit = "k"
	}
	bytes := int64(number) * map[string]int64{"": 1, "k": 1 << 10, "m": 1 << 20}[strings.TrimRight(unit, "ib")]
	if err != nil || bytes != 0 && bytes < least || bytes > most || bytes == 0 && number != 0 {
		return "", fmt.Errorf("%s is not a block size from 512 bytes to 1 MiB, such as 4k", backends.Quote(text))
	}
	if bytes%(1<<10) == 0 {
		return fmt.Sprint(bytes>>10, "k"), nil
	}
	return fmt.Sprint(bytes, "b"), nil
}
