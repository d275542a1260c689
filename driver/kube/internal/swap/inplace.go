package swap

import (
	"cmp"
	"context"

	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
)

// InPlace is a swap in which the new PV has the same name as the old one, whose UID is Old. The claim is therefore
// kept, and binds again once there is a PV whose claimRef has its UID.
type InPlace struct {
	Client kubernetes.Interface
	Old    types.UID
	To     *corev1.PersistentVolume
}

func (p InPlace) swap() Swap { return Swap{Client: p.Client, From: p.To.Name, To: p.To} }

// Check returns anything that would stop the swap from finishing. It changes nothing.
func (p InPlace) Check(ctx context.Context, alsoNeeds ...authorizationv1.ResourceAttributes) error {
	s := p.swap()
	if err := s.checkAccess(ctx, alsoNeeds); err != nil {
		return err
	}
	return cmp.Or(s.tryCreatingVolume(ctx), s.tryOldVolume(ctx))
}

// Delete deletes the old PV, after which the swap cannot be rolled back. old must have the reclaim policy Retain.
// Delete fails with a conflict if old has changed since it was read.
func (p InPlace) Delete(ctx context.Context, old *corev1.PersistentVolume) error {
	w := p.swap().writer()
	options := w.deleteOptions(p.Old)
	options.Preconditions.ResourceVersion = &old.ResourceVersion
	return w.PersistentVolumes().Delete(ctx, old.Name, options)
}

// Create waits for the deleted PV to go, and then creates To with the reclaim policy Retain. It does nothing if a new
// PV already has the name.
func (p InPlace) Create(ctx context.Context) error {
	s := p.swap()
	return Poll(ctx, "volume "+p.To.Name+" to go", func() (bool, error) {
		switch pv, err := p.Client.CoreV1().PersistentVolumes().Get(ctx, p.To.Name, metav1.GetOptions{}); {
		case apierrors.IsNotFound(err):
			return true, s.writer().createVolume(ctx, s.newVolume())
		case err != nil || pv.UID != p.Old:
			return true, err
		default:
			return false, IgnoreNotFound(s.writer().unprotectVolume(ctx, pv))
		}
	})
}
