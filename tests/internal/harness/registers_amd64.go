package harness

import "golang.org/x/sys/unix"

func editRegisters(thread int, edit func(*unix.PtraceRegs)) error {
	var registers unix.PtraceRegs
	if err := unix.PtraceGetRegs(thread, &registers); err != nil {
		return err
	}
	edit(&registers)
	return unix.PtraceSetRegs(thread, &registers)
}

// skipCall gives a system call that is beginning a number that none has.
func skipCall(thread int) error {
	return editRegisters(thread, func(r *unix.PtraceRegs) { r.Orig_rax = ^uint64(0) })
}

func setResult(thread int, result int64) error {
	return editRegisters(thread, func(r *unix.PtraceRegs) { r.Rax = uint64(result) })
}

func setLength(thread int, length uint64) error {
	return editRegisters(thread, func(r *unix.PtraceRegs) { r.Rdx = length })
}
