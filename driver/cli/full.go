//go:build !lite

package cli

import _ "stowage/driver/internal/roomyheap" // the lite build allocates too little to need it
