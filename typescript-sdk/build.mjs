// Checks the project in the working directory, and compiles it to the component that the argument names.
// `witgate build` runs this, and lets it write beside that file.

import { spawnSync } from "node:child_process";
import fs from "node:fs";
import { createRequire, SourceMap } from "node:module";
import path from "node:path";
import { fileURLToPath } from "node:url";

const SDK = path.dirname(fileURLToPath(import.meta.url));
const require = createRequire(import.meta.url);

/** Without a message, a tool has already said why. @type {(message?: string) => never} */
const fail = (message) => {
  if (message) console.error(`error: ${message}`);
  process.exit(1);
};

/** @param {string} name */
function installed(name) {
  try {
    return require.resolve(name);
  } catch {
    fail(`the package ${name.split("/")[0]} is not installed; run \`npm install\` in ${process.cwd()}`);
  }
}

/** @param {string} entry @param {import("esbuild").BuildOptions} options */
function bundle(entry, options) {
  /** @type {typeof import("esbuild")} */
  const esbuild = require(installed("esbuild"));
  const built = esbuild.build({
    ...options,
    entryPoints: [entry],
    outfile: "app.js",
    write: false,
    metafile: true,
    bundle: true,
    format: "esm",
    external: ["wasi:*"],
    // These are rewritten to use `Promise`, which the SDK refuses.
    supported: { "async-await": false, "async-generator": false, "for-await": false, "dynamic-import": false },
  });
  return built.catch((error) => fail(error.errors ? undefined : error.message));
}

async function worldOfApp() {
  const { metafile } = await bundle("app.ts", { logLevel: "error" });
  const names = metafile.outputs["app.js"]?.exports ?? [];
  if (!names.includes("about")) fail("app.ts does not export `about`");
  if (names.includes("render") === (names.includes("review") || names.includes("claims"))) {
    fail("app.ts must export either a policy's `review` or `claims`, or a template's `render`");
  }
  return names.includes("render") ? "template" : names.includes("claims") ? "claiming-policy" : "policy";
}

function checkTypes() {
  const tsc = path.join(installed("typescript/package.json"), "../bin/tsc");
  const { status } = spawnSync(process.execPath, [tsc, "--noEmit"], { stdio: ["ignore", 2, 2] });
  if (status !== 0) fail();
}

/**
 * Each line and column of `code` at which the line of the source changes. Only the project's own files are named.
 * @param {string} code @param {SourceMap} map
 */
function placesIn(code, map) {
  /** @type {[number, number, string][]} */
  const places = [];
  code.split("\n").forEach((text, line) => {
    for (let column = 0; column < text.length; column++) {
      const entry = map.findEntry(line, column);
      const isOwn =
        "originalSource" in entry && !/^(\.\.\/|\/|\w+:|witgate\/)|node_modules\//.test(entry.originalSource);
      const place = isOwn ? `${entry.originalSource}:${entry.originalLine + 1}` : "";
      // QuickJS counts from 1, and this table takes the first line.
      if (place !== places.at(-1)?.[2]) places.push([line + 2, column + 1, place]);
    }
  });
  return places;
}

async function script() {
  // Unless they are minified, esbuild's comments and names hold the paths of the files.
  const options = { minifyWhitespace: true, minifyIdentifiers: true, keepNames: true };
  const { outputFiles } = await bundle(path.join(SDK, "src/main.ts"), { ...options, sourcemap: "external" });
  /** @param {string} ending */
  const text = (ending) => outputFiles?.find((file) => file.path.endsWith(ending))?.text ?? fail(`no ${ending} file`);
  const places = placesIn(text(".js"), new SourceMap(JSON.parse(text(".map"))));
  return `const WITGATE_PLACES = ${JSON.stringify(places)};\n${text(".js")}`;
}

const output = process.argv[2] ?? fail("run `witgate build`");
/** @type {typeof import("componentize-qjs")} */
const { componentize } = require(installed("componentize-qjs"));
const world = await worldOfApp();
checkTypes();

const witPath = path.join(output, "../wit");
fs.cpSync(path.join(SDK, "worlds.wit"), path.join(witPath, "worlds.wit"));
fs.cpSync(path.join(SDK, "../wit/guest.wit"), path.join(witPath, "deps/guest.wit"));
const made = componentize({ witPath, world, jsSource: await script(), sync: true });
const { component } = await made.catch(({ message }) =>
  fail(
    message
      .replace(/(: )?Failed to evaluate user .* evaluation: (Error: )?/, "the top level of the code failed: ")
      .trim(),
  ),
);
fs.writeFileSync(output, component);
