#!/bin/sh
# Stands in for agnhost, as far as the storage suite uses it.
set -eu

if [ "$1" = pause ]; then
	trap exit TERM
	sleep 1d &
	wait
	exit
fi

show() {
	content=$(cat "$1")
	echo "content of file \"$1\": $content"
}

test "$1" = mounttest
shift
text='mount-tester new file'
for argument; do
	path=${argument#*=}
	case $argument in
	--new_file_0???=*)
		mode=${argument%%=*}
		echo "$text" >"$path"
		chmod "${mode##*_}" "$path"
		show "$path"
		;;
	--file_mode=*)
		mode=$(stat -c %A "$path")
		echo "mode of file \"$path\": $mode"
		;;
	--file_content_in_loop=*)
		# Another container of the pod may have yet to write it.
		for _ in $(seq 60); do
			grep -qsx "$text" "$path" && break
			sleep 1
		done
		show "$path"
		;;
	--retry_time=*) ;;
	*)
		echo "the stand-in for agnhost does not know $argument" >&2
		exit 2
		;;
	esac
done
