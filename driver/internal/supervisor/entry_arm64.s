#include "go_asm.h"
#include "textflag.h"

// Scratch space. The stack must stay as the kernel left it, for the runtime.
GLOBL signals<>(SB), NOPTR, $8
GLOBL callersMask<>(SB), NOPTR, $8
GLOBL defaultAction<>(SB), NOPTR, $32
GLOBL timeout<>(SB), NOPTR, $16
GLOBL waitStatus<>(SB), NOPTR, $4

// entry is the supervisor, step for step as in entry_amd64.s. R19 holds the worker's
// pid, R20 the time limit of the next wait, if it has one, and R21 the status to exit with.
TEXT ·entry(SB), NOSPLIT|NOFRAME, $0-0
	MOVD $const_exited, R0
	MOVD $defaultAction<>(SB), R1
	MOVD $0, R2
	MOVD $8, R3
	MOVD $const_sysSigaction, R8
	SVC

	MOVD $const_awaited, R0
	MOVD R0, signals<>(SB)
	MOVD $const_block, R0
	MOVD $signals<>(SB), R1
	MOVD $callersMask<>(SB), R2
	MOVD $const_sysSigprocmask, R8
	SVC

	MOVD $const_sysGetpid, R8
	SVC
	MOVD R0, ·pid(SB)

	MOVD $const_exited, R0
	MOVD $0, R1
	MOVD $const_sysClone, R8
	SVC
	MOVD R0, R19
	MOVD $0, R20
	CMP  $0, R19
	BGT  wait
	BEQ  work
	MOVD ZR, ·pid(SB)

work:
	MOVD $const_setMask, R0
	MOVD $callersMask<>(SB), R1
	MOVD $0, R2
	MOVD $const_sysSigprocmask, R8
	SVC
	JMP  _rt0_arm64_linux(SB)

reported:
	MOVD $timeout<>(SB), R20
	MOVD $const_exitTimeout, R0
	MOVD R0, 8(R20)

wait:
	MOVD $signals<>(SB), R0
	MOVD $0, R1
	MOVD R20, R2
	MOVD $8, R3
	MOVD $const_sysSigtimedwait, R8
	SVC
	CMN  $const_timedOut, R0
	BEQ  exit
	CMP  $0, R0
	BLT  wait
	CMP  $const_exited, R0
	BEQ  reap
	MOVD $0, R21
	CMP  $const_succeeded, R0
	BEQ  reported
	MOVD $1, R21
	CMP  $const_failed, R0
	BEQ  reported

	MOVD R0, R1
	MOVD R19, R0
	MOVD $const_sysKill, R8
	SVC
	JMP  wait

reap:
	MOVD  R19, R0
	MOVD  $waitStatus<>(SB), R1
	MOVD  $const_noHang, R2
	MOVD  $0, R3
	MOVD  $const_sysWait4, R8
	SVC
	CMP   R19, R0
	BNE   wait
	MOVBU 1(R1), R21
	MOVBU (R1), R0
	CBZ   R0, exit

	MOVD $1, R21
	MOVD ·pid(SB), R0
	MOVD $const_killed, R1
	MOVD $const_sysKill, R8
	SVC

exit:
	MOVD R21, R0
	MOVD $const_sysExit, R8
	SVC
	JMP  exit
