#include "go_asm.h"
#include "textflag.h"

// Scratch space. The stack must stay as the kernel left it, for the runtime.
GLOBL signals<>(SB), NOPTR, $8
GLOBL callersMask<>(SB), NOPTR, $8
GLOBL defaultAction<>(SB), NOPTR, $32
GLOBL timeout<>(SB), NOPTR, $16
GLOBL waitStatus<>(SB), NOPTR, $4

// entry is the supervisor. R12 holds the worker's pid, R13 the time limit of
// the next wait, if it has one, and R14 the status to exit with.
TEXT ·entry(SB), NOSPLIT|NOFRAME, $0-0
	// A caller that ignores SIGCHLD would keep us from hearing of the worker's exit.
	MOVQ $const_exited, DI
	LEAQ defaultAction<>(SB), SI
	MOVQ $0, DX
	MOVQ $8, R10
	MOVQ $const_sysSigaction, AX
	SYSCALL

	MOVQ $const_awaited, signals<>(SB)
	MOVQ $const_block, DI
	LEAQ signals<>(SB), SI
	LEAQ callersMask<>(SB), DX
	MOVQ $const_sysSigprocmask, AX
	SYSCALL

	MOVQ $const_sysGetpid, AX
	SYSCALL
	MOVQ AX, ·pid(SB)

	MOVQ $const_exited, DI
	MOVQ $0, SI
	MOVQ $const_sysClone, AX
	SYSCALL
	MOVQ AX, R12
	MOVQ $0, R13
	CMPQ R12, $0
	JGT  wait
	JEQ  work
	MOVQ $0, ·pid(SB) // There is no worker, so this process does the work.

work:
	MOVQ $const_setMask, DI
	LEAQ callersMask<>(SB), SI
	MOVQ $0, DX
	MOVQ $const_sysSigprocmask, AX
	SYSCALL
	JMP  _rt0_amd64_linux(SB)

reported:
	MOVQ $const_exitTimeout, timeout<>+8(SB)
	LEAQ timeout<>(SB), R13

wait:
	LEAQ signals<>(SB), DI
	MOVQ $0, SI
	MOVQ R13, DX
	MOVQ $8, R10
	MOVQ $const_sysSigtimedwait, AX
	SYSCALL
	CMPQ AX, $-const_timedOut
	JEQ  exit
	CMPQ AX, $0
	JLT  wait
	CMPQ AX, $const_exited
	JEQ  reap
	MOVQ $0, R14
	CMPQ AX, $const_succeeded
	JEQ  reported
	MOVQ $1, R14
	CMPQ AX, $const_failed
	JEQ  reported

	MOVQ R12, DI
	MOVQ AX, SI
	MOVQ $const_sysKill, AX
	SYSCALL
	JMP  wait

reap:
	MOVQ    R12, DI
	LEAQ    waitStatus<>(SB), SI
	MOVQ    $const_noHang, DX
	MOVQ    $0, R10
	MOVQ    $const_sysWait4, AX
	SYSCALL
	CMPQ    AX, R12
	JNE     wait                     // It has only stopped or continued.
	MOVBQZX waitStatus<>+1(SB), R14
	CMPB    waitStatus<>(SB), $0     // This byte has the signal that killed it.
	JEQ     exit

	MOVQ $1, R14
	MOVQ ·pid(SB), DI
	MOVQ $const_killed, SI
	MOVQ $const_sysKill, AX
	SYSCALL

exit:
	MOVQ R14, DI
	MOVQ $const_sysExit, AX
	SYSCALL
	JMP  exit
