// Builds the page into the Python package. With --check, only checks that the built files are current.
import { build } from "esbuild";
import fs from "node:fs";
import path from "node:path";

const target = "../src/lesionfield/viewer/static";

const { outputFiles, metafile } = await build({
  entryPoints: [
    { in: "src/main.tsx", out: "page" },
    { in: "src/styles/index.css", out: "page" },
  ],
  outdir: target,
  bundle: true,
  minify: true,
  format: "esm",
  target: ["chrome111", "firefox121", "safari16.4"],
  legalComments: "none",
  metafile: true,
  write: false,
});

/** Return the licence of every package that has code in the bundle. */
function buildNotices() {
  const used = Object.values(metafile.outputs).flatMap((output) =>
    Object.keys(output.inputs).filter((input) => output.inputs[input].bytesInOutput),
  );
  const directories = new Set(
    used.flatMap((input) => input.match(/^.*node_modules\/(?:@[^/]+\/)?[^/]+/) ?? []),
  );
  const sections = [...directories].sort().map((directory) => {
    const { name, version, license } = JSON.parse(fs.readFileSync(`${directory}/package.json`, "utf8"));
    const file = fs.readdirSync(directory).find((entry) => /^licen[cs]e/i.test(entry));
    const text = fs.readFileSync(`${directory}/${file}`, "utf8");
    return `${name} ${version} (${license})\n\n${text.trim()}\n`;
  });
  return ["page.js contains code from these packages.\n", ...sections].join(`\n${"-".repeat(80)}\n`);
}

/** Throw if the module `input` imports itself, directly or through other modules. */
function checkImportCycles(input, ancestors = []) {
  if (ancestors.includes(input)) throw new Error(`Import cycle: ${[...ancestors, input].join(" -> ")}`);
  const imports = metafile.inputs[input].imports.filter(
    ({ path, external }) => !external && path.startsWith("src/"),
  );
  for (const { path } of imports) checkImportCycles(path, [...ancestors, input]);
}

checkImportCycles("src/main.tsx");

const files = {
  ...Object.fromEntries(outputFiles.map((file) => [path.basename(file.path), file.text])),
  "index.html": fs.readFileSync("src/index.html", "utf8"),
  "THIRD-PARTY-NOTICES.txt": buildNotices(),
};

for (const [name, text] of Object.entries(files)) {
  const file = path.join(target, name);
  if (!process.argv.includes("--check")) {
    fs.mkdirSync(target, { recursive: true });
    fs.writeFileSync(file, text);
  } else if (!fs.existsSync(file) || fs.readFileSync(file, "utf8") !== text) {
    console.error(`${file} is out of date. Run \`npm run build\` in web/.`);
    process.exitCode = 1;
  }
}
