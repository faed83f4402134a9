package web

import (
	"net/http"

	"github.com/gin-gonic/gin"
	"github.com/labstack/echo/v4"

	"github.com/oncekey/oncekey"
	"github.com/oncekey/oncekey/httpadapter"
)

func forGin(engine *gin.Engine, once func(http.Handler) http.Handler) gin.HandlerFunc {
	return func(c *gin.Context) {
		writer, request := c.Writer, c.Request
		defer func() { c.Writer, c.Request = writer, request }()
		once(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			// Gin has no other constructor for its writer.
			c.Writer, c.Request = gin.CreateTestContextOnly(w, engine).Writer, r
			c.Next()
			if len(c.Errors) > 0 && !c.Writer.Written() && c.Writer.Status() == http.StatusOK {
				httpadapter.SetOutcome(r.Context(), oncekey.OutcomeUnknown) // outer middleware will answer
				return
			}
			c.Writer.WriteHeaderNow()
		})).ServeHTTP(writer, request)
		c.Abort() // or Gin would run the handler after a replay
	}
}

func forEcho(once func(http.Handler) http.Handler) echo.MiddlewareFunc {
	return func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c echo.Context) error {
			response, request := c.Response(), c.Request()
			defer func() { c.SetResponse(response); c.SetRequest(request) }()
			once(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				c.SetRequest(r)
				c.SetResponse(echo.NewResponse(w, c.Echo()))
				if err := next(c); err != nil {
					c.Error(err) // here, so that the error's answer is the one recorded
				}
			})).ServeHTTP(response, request)
			return nil
		}
	}
}
