// Starts Swagger UI with the console's key. This is a file of its own because the page's policy allows no inline script.

import {recall} from "./lib/session.js";

const dark = matchMedia("(prefers-color-scheme: dark)");
dark.onchange = () => document.documentElement.classList.toggle("dark-mode", dark.matches);
dark.onchange();
const viewer = SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#api",
  // The validator is a site elsewhere.
  validatorUrl: null,
  docExpansion: "none",
  defaultModelsExpandDepth: -1,
  deepLinking: true,
  tryItOutEnabled: true,
  onComplete() {
    const [scheme] = Object.keys(viewer.specSelectors.specJson().toJS().components.securitySchemes);
    if (recall("key")) viewer.preauthorizeApiKey(scheme, recall("key"));
  },
});
// A page that the browser has kept for Back would have the key of a sign-in that has ended since.
addEventListener("pageshow", (event) => event.persisted && location.reload());
