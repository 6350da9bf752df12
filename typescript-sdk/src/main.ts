/** The component's entry point. A type error here means that an export of `app.ts` has the wrong signature. */

import "./environment.ts";
import * as app from "#app";
import { exportsOf } from "./guest.ts";

export const { describe, review, claims, render } = exportsOf(app);
