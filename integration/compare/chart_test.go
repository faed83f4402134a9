//go:build unix

package compare

import (
	"flag"
	"fmt"
	"html"
	"os"
	"slices"
	"strings"
	"testing"
)

var chart = flag.String("chart", "", "draw the lock cycles in this SVG `file`")

// drawChart draws a group of bars for each number of callers, all to one scale.
func drawChart(b *testing.B, contenders []contender, callers []int, rates [][]float64) {
	if *chart == "" {
		return
	}
	const left, longest, row = 230, 440, 20
	var svg strings.Builder
	most, y := slices.Max(slices.Concat(rates...)), 30
	fmt.Fprintf(&svg, `<text x="16" y="%d" font-size="16" font-weight="bold">Lock and unlock on Redis, thousand cycles a second</text>`+"\n", y)
	for group, n := range callers {
		y += row + 12
		fmt.Fprintf(&svg, `<text x="16" y="%d" font-weight="bold">%d at once</text>`+"\n", y, n)
		for i, c := range contenders {
			y += row
			colour, width := "#9aa3ad", int(longest*rates[group][i]/most)
			if strings.HasPrefix(c.name, "oncekey") {
				colour = "#1f6feb"
			}
			fmt.Fprintf(&svg, `<text x="%d" y="%d" text-anchor="end">%s</text><rect x="%d" y="%d" width="%d" height="14" fill="%s"/><text x="%d" y="%[2]d">%.1[9]f</text>`+"\n",
				left-8, y, html.EscapeString(c.name), left, y-12, width, colour, left+width+6, rates[group][i]/1000)
		}
	}
	must(b, os.WriteFile(*chart, fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="730" height="%d" font-family="sans-serif" font-size="13">`+
		"\n"+`<rect width="100%%" height="100%%" fill="white"/>`+"\n%s</svg>\n", y+row, svg.String()), 0o644))
}
