// Package lua puts the files of package scripts together.
package lua

import "io/fs"

// Files is set by importing package scripts. Only that package can embed them,
// and whatever it exported would be public.
var Files fs.FS

// Source returns the script with this name, such as "claim", ready for EVAL: the
// shared files that it builds on, and then its own. It panics on an unknown name.
func Source(name string) string {
	parts := []string{"batch", "record", name}
	switch name {
	case "lock", "unlock":
		parts = []string{name + "_alone", "batch", name}
	case "renew_lock":
		parts = []string{"batch", name}
	case "check":
		parts = []string{name}
	}
	var source []byte
	for _, part := range parts {
		b, err := fs.ReadFile(Files, part+".lua")
		if err != nil {
			panic(err)
		}
		source = append(source, b...)
	}
	return string(source)
}
