// What the user picks or drops, as items: `{ name, file }`, or for a folder `{ name, list(limit) }`.
// `list` gives `{ files, skipped }`: each file as `[path, file]`, and the names that stay on the user's machine.

const staysHome = (name) => /^(\.git|\.env.*|\.venv|node_modules|__pycache__|\.DS_Store)$/s.test(name);

/** Of a file input, which may have been given a folder. */
export function picked([...chosen]) {
  const name = chosen[0]?.webkitRelativePath.split("/")[0];
  if (!name) return chosen.map((file) => ({ name: file.name, file }));
  const [files, skipped] = [[], new Set()];
  for (const file of chosen) {
    const names = file.webkitRelativePath.split("/").slice(1);
    if (names.some(staysHome)) skipped.add(names.find(staysHome));
    else files.push([names.join("/"), file]);
  }
  return [{ name, list: async () => ({ files, skipped }) }];
}

/** `take` gets the items of each drop on the window. */
export function onDrop(take) {
  function handle(event) {
    if (!event.dataTransfer?.types.includes("Files")) return;
    event.preventDefault(); // The browser would open the file in place of the page.
    document.body.classList.toggle("dropping", event.type === "dragover");
    if (event.type === "drop") take([...event.dataTransfer.items].filter(({ kind }) => kind === "file").map(dropped));
  }
  for (const type of ["dragover", "dragleave", "drop"]) addEventListener(type, handle);
}

function dropped(item) {
  const [entry, file] = [item.webkitGetAsEntry(), item.getAsFile()];
  return entry?.isDirectory ? { name: entry.name, list: (limit) => walk(entry, limit) } : { name: file.name, file };
}

/** It stops soon after `limit` files, as the folder may be a whole disk. */
async function walk(top, limit) {
  const [files, skipped, folders] = [[], new Set(), [top]];
  const read = (entry) =>
    new Promise((resolve, reject) => entry.file(resolve, reject)).then(
      (file) => files.push([entry.fullPath.slice(top.fullPath.length + 1), file]),
      () => skipped.add(entry.name), // Such as a link that leads nowhere.
    );
  for (const folder of folders) {
    const reader = folder.createReader();
    while (files.length <= limit) {
      const some = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
      if (!some.length) break;
      const reading = [];
      for (const entry of some) {
        if (staysHome(entry.name)) skipped.add(entry.name);
        else if (entry.isDirectory) folders.push(entry);
        else reading.push(read(entry));
      }
      await Promise.all(reading);
    }
  }
  return { files, skipped };
}
