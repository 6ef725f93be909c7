package recipes

import (
	"net/http"

	"github.com/labstack/echo/v5"
)

// Echo adapts the result of httplimit.Middleware to echo.
//
// echo.WrapMiddleware alone is enough, except with WithRefund: echo turns a
// handler's error into a status only after all middleware has returned, so a
// failed login would look like a success.
func Echo(limit func(http.Handler) http.Handler) echo.MiddlewareFunc {
	return func(next echo.HandlerFunc) echo.HandlerFunc {
		return echo.WrapMiddleware(limit)(func(c *echo.Context) error {
			err := next(c)
			if err != nil {
				c.Echo().HTTPErrorHandler(c, err)
			}
			return err
		})
	}
}
