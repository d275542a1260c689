// Package archive turns a directory into a POSIX (pax) tar, and a tar into a directory. It preserves owners, modes,
// modification times, hard and symbolic links, devices, FIFOs, extended attributes, ACLs and holes.
//
// Both directions work from open directories, one name at a time, and never follow a symbolic link. So nothing outside
// the directory is read or written, and a path may be of any length. Memory does not grow with the number of entries,
// except that Pack remembers the files that have several hard links.
//
// A [Source] and a [Replica] build on that to copy a directory that is in use, and then to bring the copy up to date.
// They keep a few bytes for each entry.
//
// # Terms
//
// A sum is an XXH64 checksum. A file's content sum covers its data, and its inode sum also covers its metadata. A file's
// stamp is a hash of its inode number, size and times; if the stamp is unchanged, the file need not be read again. A
// supplement holds what restic does not restore of a tree.
//
// # Files
//
//	Packing        pack.go, walk.go, readahead.go, header.go, output.go, file.go (the output file)
//	Unpacking      unpack.go, dirstack.go, metadata.go, input.go
//	Both           holes.go, attributes.go, acl.go, compress.go (with full.go and lite.go), measure.go, report.go
//	Live copies    source.go, changes.go and patch.go (sending); replica.go and patcher.go (receiving); sums.go,
//	               stamp.go and table.go (detecting changes)
//	Backups        supplement.go, supplement_apply.go, punch.go, writers.go
package archive
