// The entry point: fetches the server's metadata and shows one of the two views.

import { AnnotationView } from "./annotation.js";
import { getJson } from "./api.js";
import { assignColours } from "./colours.js";
import { getElement, showError } from "./dom.js";
import { formatQuantity } from "./format.js";
import { setUpMicrophone } from "./microphone.js";
import { pausePlayback } from "./player.js";
import { setUpUploads } from "./uploads.js";

async function initializePage() {
  const [model, summary] = await Promise.all([getJson("v1/model"), getJson("v1/desk")]);
  assignColours([...(summary?.choices ?? []), ...model.names]);
  getElement("about").textContent =
    `The model “${model.name}” predicts ${model.names.join(", ")}, and has ${formatQuantity(model.voters.length, "voter")}. ` +
    "Do not use it to make decisions about people.";
  setUpUploads(model);
  setUpMicrophone(model);
  getElement("views").hidden = !summary;
  addEventListener("hashchange", () => showView(summary !== null));
  showView(summary !== null);
  if (summary) await new AnnotationView(summary, model).initialize();
}

function showView(hasAnnotationView) {
  const view = hasAnnotationView && location.hash !== "#predict" ? "annotate" : "predict";
  pausePlayback();
  for (const link of getElement("views").children) {
    const name = link.hash.slice(1);
    link.ariaCurrent = name === view ? "page" : null;
    getElement(`${name}-view`).hidden = name !== view;
  }
}

initializePage().catch((error) => showError(error.message));
