// This is a file of its own because the page's policy allows no inline script. The validator is a site elsewhere.
SwaggerUIBundle({url: "openapi.json", dom_id: "#api", validatorUrl: null});
