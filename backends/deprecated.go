package backends

// These are the names that the first release gave to types, kept so that its programs still compile.
type (
	// Rationer is the former name of [QuotaEnforcer].
	//
	// Deprecated: use QuotaEnforcer.
	Rationer = QuotaEnforcer

	// Borrower is the former name of [PreProvisioned].
	//
	// Deprecated: use PreProvisioned.
	Borrower = PreProvisioned

	// Examiner is the former name of [NodeChecker].
	//
	// Deprecated: use NodeChecker.
	Examiner = NodeChecker

	// VolumeExaminer is the former name of [VolumeChecker].
	//
	// Deprecated: use VolumeChecker.
	VolumeExaminer = VolumeChecker

	// Sweeper is the former name of [Cleaner].
	//
	// Deprecated: use Cleaner.
	Sweeper = Cleaner

	// Meter is the former name of [UsageReporter].
	//
	// Deprecated: use UsageReporter.
	Meter = UsageReporter

	// Original is the former name of [CloneSource].
	//
	// Deprecated: use CloneSource.
	Original = CloneSource

	// Setup is the former name of [InitState].
	//
	// Deprecated: use InitState.
	Setup = InitState

	// Reach is the former name of [AccessScope]. Here the new name is the alias, because exported fields of package
	// flex have this type, and apidiff does not follow a renaming from one package into another.
	//
	// Deprecated: use AccessScope.
	Reach string
)
