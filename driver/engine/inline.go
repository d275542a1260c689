package engine

import (
	"context"
	"os"
	"strconv"
	"strings"

	"stowage/backends"
	"stowage/driver/host"
	"stowage/driver/pool"
)

// If the pool sets no maxTotal, its inline volumes together may take its size divided by defaultInlineDivisor.
const defaultInlineDivisor = 10

// asInline checks an operator's request to create the inline volume NAMESPACE/NAME, and returns it with that namespace
// as the owner.
func (e *Engine) asInline(r Request) (Request, error) {
	namespace, name, _ := strings.Cut(r.Name, "/")
	switch {
	case !pool.IsDNSLabel(namespace) || !pool.IsDNSLabel(name):
		return r, backends.ErrInvalid.Errorf("no pod could name the inline volume %s; write NAMESPACE/NAME, with the name that the pod gives it", backends.Quote(r.Name))
	case r.Namespace != "" && r.Namespace != namespace, r.Claim != "":
		return r, backends.ErrInvalid.Errorf("the inline volume %q belongs to namespace %q, and can have no other owner and no claim", r.Name, namespace)
	case r.Pod != nil:
		return r, backends.ErrDenied.Errorf("only an operator can restore an inline volume; leave out the keys that come from Kubernetes")
	case !e.pool.Inline.Admits(namespace):
		return r, backends.ErrDenied.Errorf("pool %q allows no inline volumes in namespace %q; use a plain name, or add it to inline.namespaces in pool.yaml", e.pool.Name, namespace)
	}
	r.Namespace = namespace
	return r, nil
}

// reserveInlineSpace checks that an inline volume of this size fits within the pool's maxSize and maxTotal, and does
// nothing for other volumes. It leaves a reservation that other calls count until release removes it, so that the pool
// need not stay locked while the volume is created.
func (lv *lockedVolume) reserveInlineSpace(ctx context.Context, fullName string, size int64) error {
	if !isInline(fullName) {
		return nil
	}
	if limit := lv.pool.Inline.MaxSize; limit > 0 && size > limit {
		return backends.ErrDenied.Errorf("%s is more than the %s that pool %q allows an inline volume; ask for less, use a claim, or raise inline.maxSize",
			backends.FormatSize(size), backends.FormatSize(limit), lv.pool.Name)
	}
	limit, err := lv.inlineTotalLimit(ctx)
	if limit == 0 || err != nil {
		return err
	}
	if err := host.MakeDir(lv.path(inlineDir)); err != nil {
		return err
	}
	lock, err := host.LockDir(ctx, lv.path(inlineDir))
	if err != nil {
		return err
	}
	defer lock.Close()

	others, err := lv.otherInlineBytes(ctx)
	if err != nil {
		return err
	}
	if others+size > limit {
		return backends.ErrNoSpace.Errorf("%s does not fit: other inline volumes have %s of the %s that pool %q allows them; ask for less, remove one with `stowage rm`, or raise inline.maxTotal",
			backends.FormatSize(size), backends.FormatSize(others), backends.FormatSize(limit), lv.pool.Name)
	}
	if err := lv.releaseInlineSpace(); err != nil {
		return err
	}
	// The size is stored as the target of a symbolic link, because a link is created atomically.
	return os.Symlink(strconv.FormatInt(size, 10), lv.path(inlineDir, lv.key))
}

func (lv *lockedVolume) releaseInlineSpace() error {
	if err := host.CheckDir(lv.path(inlineDir)); err != nil {
		return host.IgnoreMissing(err)
	}
	return host.IgnoreMissing(os.Remove(lv.path(inlineDir, lv.key)))
}

// inlineTotalLimit returns how many bytes all inline volumes together may have, or zero if there is no limit.
func (lv *lockedVolume) inlineTotalLimit(ctx context.Context) (int64, error) {
	reporter, ok := lv.backend.(backends.UsageReporter)
	if lv.pool.Inline.MaxTotal > 0 || !ok {
		return lv.pool.Inline.MaxTotal, nil
	}
	space, err := reporter.Space(ctx)
	return max(space.Total/defaultInlineDivisor, 1), err
}

// otherInlineBytes adds up the sizes of the other inline volumes and reservations. It reads the reservations before the
// volumes: a reservation is removed only after its volume exists, so in this order none is missed.
func (lv *lockedVolume) otherInlineBytes(ctx context.Context) (total int64, err error) {
	reservations, err := host.ReadDir(lv.path(inlineDir))
	if err != nil {
		return 0, err
	}
	sizes := map[string]int64{}
	for _, reservation := range reservations {
		if text, err := os.Readlink(lv.path(inlineDir, reservation.Name())); err == nil {
			sizes[reservation.Name()], _ = strconv.ParseInt(text, 10, 64)
		}
	}
	// Leave out a volume that cannot be read, so that it does not block the creation of every other.
	volumes, err := lv.backend.List(ctx)
	if _, err := splitListError(err); err != nil {
		return 0, err
	}
	for _, v := range volumes {
		if isInline(v.Labels.Name) {
			sizes[v.Key] = max(sizes[v.Key], v.Size)
		}
	}
	delete(sizes, lv.key)
	for _, size := range sizes {
		total += size
	}
	return total, nil
}
