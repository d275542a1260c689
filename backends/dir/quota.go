package dir

import (
	"context"
	"hash/crc32"
	"strings"

	"stowage/backends"
	"stowage/backends/internal/catalog"
	"stowage/driver/host"
)

// Project IDs are taken from the 2^30 that start at firstProject. That avoids the low ones, which administrators,
// container runtimes and the kubelet give out.
const firstProject = 1 << 30

const howToEnable = "mount an xfs with prjquota, or an ext4 with prjquota and the features quota and project, on Linux 5.14 or later"

func parseQuota(text string) (string, error) {
	if strings.EqualFold(text, "auto") {
		return "auto", nil
	}
	value, err := backends.ParseBool(text)
	if err != nil {
		return "", backends.ErrInvalid.Errorf("%s is not one of auto, true, false", backends.Quote(text))
	}
	return value, nil
}

func (b backend) EnforcesSize(key string) bool {
	if key == "" {
		return b.quota != "false" && host.EnforcesProjectQuotas(b.Dir)
	}
	entry, err := b.Read(key)
	return err == nil && b.isLimited(key, entry)
}

// isLimited reports whether a quota applies to the volume. It does not if the volume was copied from another
// filesystem, because a copy loses its project ID.
func (b backend) isLimited(key string, e catalog.Entry) bool {
	if e.Project == 0 || !host.EnforcesProjectQuotas(b.Dir) {
		return false
	}
	project, _ := host.ProjectOf(b.Path(key, dataDir))
	return project == e.Project
}

// assignProject gives a new volume's directory a project ID that nothing else on the filesystem has. It returns zero
// if the pool uses no quotas.
func (b backend) assignProject(data string) (uint32, error) {
	if !b.EnforcesSize("") {
		if b.quota == "true" {
			return 0, backends.ErrUnavailable.Errorf("the pool demands a quota, but the filesystem of %s enforces none; %s, or set quota: auto", b.Dir, howToEnable)
		}
		return 0, nil
	}
	// The search starts at a hash of the path, so that calls which run at once do not try the same ID.
	for n := crc32.ChecksumIEEE([]byte(data)); ; n++ {
		project := firstProject + n%firstProject
		if quota, err := host.ProjectQuota(data, project); err != nil {
			return 0, err
		} else if quota.IsVacant {
			return project, host.SetProject(data, project)
		}
	}
}

// applyLimit raises the quota of the volume's project to the volume's size. It runs at every Open, and not at
// creation. That way a kill or a crash leaves neither a limit with no volume, nor a volume in use with no limit.
func (b backend) applyLimit(key string, entry catalog.Entry) error {
	if !b.isLimited(key, entry) {
		return nil
	}
	if quota, err := host.ProjectQuota(b.Dir, entry.Project); err != nil || quota.Limit >= entry.Size {
		return err
	}
	return host.LimitProject(b.Dir, entry.Project, entry.Size)
}

// freeProject removes the quota of a volume that is being deleted. It takes the project ID from the entry, because the
// directory's owner can change the directory's own.
func freeProject(dir string) error {
	entry, err := catalog.ReadDebris(dir)
	if err != nil || entry.Project == 0 || !host.EnforcesProjectQuotas(dir) {
		return err
	}
	return host.LimitProject(dir, entry.Project, 0)
}

func (b backend) ExamineNode(context.Context) []backends.Finding {
	if b.quota != "true" || b.EnforcesSize("") {
		return nil
	}
	return []backends.Finding{{
		Check: "quota", Subject: b.Dir, Severity: backends.Fault,
		Problem: "the pool demands a quota, but this filesystem enforces none", Remedy: howToEnable,
	}}
}

func (b backend) ExamineVolume(_ context.Context, v backends.Volume) []backends.Finding {
	if err := checkData(b.Path(v.Key, dataDir)); err != nil {
		return backends.Trouble("volumes", v.Labels.Name, err, "restore it from a backup, or remove the volume")
	}
	if !b.EnforcesSize("") || b.EnforcesSize(v.Key) {
		return nil
	}
	return []backends.Finding{{
		Check: "quota", Subject: v.Labels.Name, Severity: backends.Warning,
		Problem: "its size is not enforced: it is older than the filesystem's quotas, or has left its project", Remedy: "copy its files to a new volume",
	}}
}
