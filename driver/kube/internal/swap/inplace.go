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

// InPlace is a swap in which the new PV has the old one's name. The claim therefore
// stays, and binds again once there is a PV whose claimRef has its uid.
type InPlace struct {
	Client kubernetes.Interface
	Old    types.UID
	To     *corev1.PersistentVolume
}

func (p InPlace) swap() Swap { return Swap{Client: p.Client, From: p.To.Name, To: p.To} }

// Check returns what would keep the swap from finishing. It changes nothing.
func (p InPlace) Check(ctx context.Context, alsoNeeds ...authorizationv1.ResourceAttributes) error {
	s := p.swap()
	if err := s.checkAccess(ctx, alsoNeeds); err != nil {
		return err
	}
	return cmp.Or(s.tryCreatingVolume(ctx), s.tryOldVolume(ctx))
}

// Delete starts the swap, after which it can only go forward. old must be retained. If it has changed since it was read, that is a conflict.
func (p InPlace) Delete(ctx context.Context, old *corev1.PersistentVolume) error {
	w := p.swap().writer()
	options := w.deleting(p.Old)
	options.Preconditions.ResourceVersion = &old.ResourceVersion
	return w.PersistentVolumes().Delete(ctx, old.Name, options)
}

// Create makes To, retained, once the deleted PV is gone. It does nothing if the name has passed to a new PV.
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
