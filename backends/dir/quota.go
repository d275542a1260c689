package dir

import (
	"context"
	"hash/crc32"
	"strings"

	"stowage/backends"
	"stowage/backends/internal/catalog"
	"stowage/driver/host"
)

// Projects are taken from the 2^30 above this, clear of the low ones that
// people, container runtimes and the kubelet give out.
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

// isLimited is false too for a volume that was copied to another filesystem, and left its project behind.
func (b backend) isLimited(key string, e catalog.Entry) bool {
	if e.Project == 0 || !host.EnforcesProjectQuotas(b.Dir) {
		return false
	}
	project, _ := host.ProjectOf(b.Path(key, dataDir))
	return project == e.Project
}

// takeProject gives a new volume's directory a project that nothing on the filesystem has.
func (b backend) takeProject(data string) (uint32, error) {
	if !b.EnforcesSize("") {
		if b.quota == "true" {
			return 0, backends.ErrUnavailable.Errorf("the pool demands a quota, but the filesystem of %s enforces none; %s, or set quota: auto", b.Dir, howToEnable)
		}
		return 0, nil
	}
	// Starting from the path, calls that run at once do not try for the same one.
	for n := crc32.ChecksumIEEE([]byte(data)); ; n++ {
		project := firstProject + n%firstProject
		if quota, err := host.ProjectQuota(data, project); err != nil {
			return 0, err
		} else if quota.IsVacant {
			return project, host.SetProject(data, project)
		}
	}
}

// applyLimit comes before every use, and not at creation. So a kill or a crash
// leaves neither a limit with no volume, nor a volume in use with no limit.
func (b backend) applyLimit(key string, entry catalog.Entry) error {
	if !b.isLimited(key, entry) {
		return nil
	}
	if quota, err := host.ProjectQuota(b.Dir, entry.Project); err != nil || quota.Limit >= entry.Size {
		return err
	}
	return host.LimitProject(b.Dir, entry.Project, entry.Size)
}

// freeProject goes by the entry, since the owner of a directory can change its project.
func freeProject(debris string) error {
	entry, err := catalog.ReadDebris(debris)
	if err != nil || entry.Project == 0 || !host.EnforcesProjectQuotas(debris) {
		return err
	}
	return host.LimitProject(debris, entry.Project, 0)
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
