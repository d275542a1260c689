module gopkg.in/freddierice/go-losetup.v1

go 1.26.0
