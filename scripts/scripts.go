// Package scripts holds the Lua transitions that package goredis runs. Each file
// is headed by its keys, arguments and replies. It has no API.
package scripts

import (
	"embed"

	"github.com/oncekey/oncekey/internal/lua"
)

//go:embed *.lua
var files embed.FS

func init() { lua.Files = files }
