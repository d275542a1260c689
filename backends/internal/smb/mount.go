package smb

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"

	"golang.org/x/sys/unix"

	"stowage/backends"
	"stowage/backends/internal/sharedfs"
)

// Mount calls the kernel itself, so the password is in no argument, environment or file, and nodes need no mount.cifs.
func (s share) Mount(ctx context.Context, c sharedfs.Client) error {
	who, err := s.account(c.Key)
	if err != nil {
		return err
	}
	isExisting := c.Subdir == existingStorage
	ofPool := strings.FieldsFunc(s.Settings["mountOptions"], func(r rune) bool { return r == ',' })
	options := privateOptions(ofPool)
	if !c.Private {
		if options, err = podOptions(ofPool, isExisting); err != nil {
			return err
		}
	}
	// Otherwise the kernel reuses the session of another mount by a user with this name. It does
	// not compare their domains, nor their passwords if that session has none.
	defaults := []string{"nosharesock"}
	if strings.ContainsFunc(c.Share+who.user+who.domain+who.password, func(r rune) bool { return r > unicode.MaxASCII }) {
		defaults = append(defaults, "iocharset=utf8")
	}
	data := strings.Join(slices.Concat(defaults, options, who.options()), ",")

	addresses, err := s.addresses(ctx, ofPool)
	if err != nil {
		return err
	}
	for _, address := range addresses {
		err = sharedfs.MountInKernel(ctx, s.unc(c.Share), c.MountPoint, "cifs", "ip="+address+","+data)
		if !isUnreachable(err) {
			break
		}
	}
	if isExisting && errors.Is(err, unix.ENOENT) {
		return backends.ErrNotFound.Errorf("the server has no share or directory %s", s.unc(c.Share))
	}
	return explain(err, c.Title, who)
}

// addresses returns those to try for the server. The mount option ip overrides its name.
func (s share) addresses(ctx context.Context, options []string) ([]string, error) {
	for _, option := range options {
		if address, given := strings.CutPrefix(option, "ip="); given {
			return []string{address}, nil
		}
	}
	addresses, err := sharedfs.Resolve(ctx, s.Settings["server"])
	if err != nil {
		return nil, fmt.Errorf("%w; correct the setting server, or give an address there", err)
	}
	return addresses, nil
}

func isOneOf(err error, numbers ...unix.Errno) bool {
	errno, _ := errors.AsType[unix.Errno](err)
	return slices.Contains(numbers, errno)
}

// isUnreachable includes EINPROGRESS, which is how the kernel reports a connection that has timed out.
func isUnreachable(err error) bool {
	return isOneOf(err, unix.ECONNREFUSED, unix.EHOSTUNREACH, unix.ENETUNREACH, unix.EINPROGRESS, unix.ETIMEDOUT)
}

// explain says what the kernel's few error numbers mean for this client.
func explain(err error, title string, who account) error {
	var remedy string
	switch {
	case err == nil:
		return nil
	case isOneOf(err, unix.EACCES, unix.EKEYEXPIRED, unix.EKEYREVOKED):
		return backends.ErrDenied.Errorf("%s does not admit %s (%w); check the user, the domain and the password, and the share's permissions", title, who, err)
	case isOneOf(err, unix.EINVAL, unix.ERANGE):
		return backends.ErrInvalid.Errorf("cannot mount %s (%w); check the pool's mountOptions against this kernel, whose reason is in dmesg", title, err)
	case isOneOf(err, unix.ENODEV):
		remedy = "this kernel has no SMB client, so install its module cifs"
	case isOneOf(err, unix.ELIBACC):
		remedy = "the kernel lacks a module for a character set, such as nls_utf8, or for a cipher, and dmesg names it"
	case isOneOf(err, unix.ENOENT, unix.ENOTDIR):
		remedy = "the server has no such share or directory, so create it or correct the pool's settings"
	case isOneOf(err, unix.EOPNOTSUPP, unix.EHOSTDOWN):
		remedy = "the server may not have the version of SMB, the signing or the encryption that this node asks for, so check mountOptions and dmesg"
	case isUnreachable(err), errors.Is(err, context.DeadlineExceeded):
		remedy = "check the server, and the network between that and this node"
	default:
		remedy = "see dmesg"
	}
	return fmt.Errorf("%w; %s", err, remedy)
}
