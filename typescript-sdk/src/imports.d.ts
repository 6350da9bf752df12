/** What the build supplies: the imports of `worlds.wit`, and where the bundled code came from. */

declare module "wasi:cli/stderr@0.2.0" {
  export function getStderr(): { blockingWriteAndFlush(bytes: Uint8Array): void } & Disposable;
}

declare module "wasi:random/random@0.2.0" {
  export function getRandomU64(): bigint;
}

/** Sorted lines and columns of the bundle. From each on, the code is that of `place`, or not the project's. */
declare const WITGATE_PLACES: [line: number, column: number, place: string][];
