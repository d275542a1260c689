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

// defaultInlineShare is the part of a pool, one in so many, that inline
// volumes may take in all where the pool sets no maxTotal.
const defaultInlineShare = 10

// asInline checks a person's request to make the inline volume NAMESPACE/NAME, and gives it its owner.
func (e *Engine) asInline(r Request) (Request, error) {
	namespace, name, _ := strings.Cut(r.Name, "/")
	switch {
	case !pool.IsDNSLabel(namespace) || !pool.IsDNSLabel(name):
		return r, backends.ErrInvalid.Errorf("no pod could name the inline volume %s; write NAMESPACE/NAME, with the name that the pod gives it", backends.Quote(r.Name))
	case r.Namespace != "" && r.Namespace != namespace, r.Claim != "":
		return r, backends.ErrInvalid.Errorf("the inline volume %q belongs to namespace %q, and can have no other owner and no claim", r.Name, namespace)
	case r.Pod != nil:
		return r, backends.ErrDenied.Errorf("only a person can restore an inline volume; leave out the keys that come from Kubernetes")
	case !e.pool.Inline.Admits(namespace):
		return r, backends.ErrDenied.Errorf("pool %q allows no inline volumes in namespace %q; use a plain name, or add it to inline.namespaces in pool.yaml", e.pool.Name, namespace)
	}
	r.Namespace = namespace
	return r, nil
}

// reserve checks that the pool's bounds let a volume have this size, if it is
// an inline one. The size then counts against other calls until the release,
// so that no lock on the whole pool need be held while the volume is made.
func (h *held) reserve(ctx context.Context, fullName string, size int64) error {
	if !isInline(fullName) {
		return nil
	}
	if limit := h.pool.Inline.MaxSize; limit > 0 && size > limit {
		return backends.ErrDenied.Errorf("%s is more than the %s that pool %q allows an inline volume; ask for less, use a claim, or raise inline.maxSize",
			backends.FormatSize(size), backends.FormatSize(limit), h.pool.Name)
	}
	limit, err := h.inlineTotalLimit(ctx)
	if limit == 0 || err != nil {
		return err
	}
	if err := host.MakeDir(h.path(inlineDir)); err != nil {
		return err
	}
	lock, err := host.LockDir(ctx, h.path(inlineDir))
	if err != nil {
		return err
	}
	defer lock.Close()

	others, err := h.otherInlineBytes(ctx)
	if err != nil {
		return err
	}
	if others+size > limit {
		return backends.ErrNoSpace.Errorf("%s does not fit: other inline volumes have %s of the %s that pool %q allows them; ask for less, remove one with `stowage rm`, or raise inline.maxTotal",
			backends.FormatSize(size), backends.FormatSize(others), backends.FormatSize(limit), h.pool.Name)
	}
	if err := h.cancelReservation(); err != nil {
		return err
	}
	// A link is a small file that appears whole.
	return os.Symlink(strconv.FormatInt(size, 10), h.path(inlineDir, h.key))
}

func (h *held) cancelReservation() error {
	if err := host.CheckDir(h.path(inlineDir)); err != nil {
		return host.IgnoreMissing(err)
	}
	return host.IgnoreMissing(os.Remove(h.path(inlineDir, h.key)))
}

// inlineTotalLimit is zero if there is none.
func (h *held) inlineTotalLimit(ctx context.Context) (int64, error) {
	meter, ok := h.backend.(backends.UsageReporter)
	if h.pool.Inline.MaxTotal > 0 || !ok {
		return h.pool.Inline.MaxTotal, nil
	}
	space, err := meter.Space(ctx)
	return max(space.Total/defaultInlineShare, 1), err
}

// otherInlineBytes reads the reservations first. One is dropped only after its
// volume exists, so in this order none is missed.
func (h *held) otherInlineBytes(ctx context.Context) (total int64, err error) {
	reservations, err := host.ReadDir(h.path(inlineDir))
	if err != nil {
		return 0, err
	}
	sizes := map[string]int64{}
	for _, reservation := range reservations {
		if text, err := os.Readlink(h.path(inlineDir, reservation.Name())); err == nil {
			sizes[reservation.Name()], _ = strconv.ParseInt(text, 10, 64)
		}
	}
	// A volume that cannot be read is not counted, rather than stop every other.
	volumes, err := h.backend.List(ctx)
	if _, err := splitListError(err); err != nil {
		return 0, err
	}
	for _, v := range volumes {
		if isInline(v.Labels.Name) {
			sizes[v.Key] = max(sizes[v.Key], v.Size)
		}
	}
	delete(sizes, h.key)
	for _, size := range sizes {
		total += size
	}
	return total, nil
}
