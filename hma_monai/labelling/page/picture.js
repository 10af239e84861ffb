// An image at its full size and depth, and its look under a window. Shades run from 0, black, to 1, white.

import { request } from "./api.js";

export async function loadPicture(query) {
  const { data, headers } = await request("view/image", { query, seconds: 300 });
  if (!headers.has("x-levels")) {
    const bitmap = await createImageBitmap(data, { colorSpaceConversion: "none" });
    return new Picture({
      bitmap,
      width: bitmap.width,
      height: bitmap.height,
      channels: 4,
      black: 0,
      white: 255,
      top: 255,
    });
  }
  const [height, width, channels, black, white] = headers.get("x-levels").split(",").map(Number);
  const levels = new Uint16Array(await data.arrayBuffer());
  return new Picture({ levels, width, height, channels, black, white, top: 65535 });
}

class Picture {
  constructor(fields) {
    Object.assign(this, fields);
  }

  shade(level) {
    return (level - this.black) / (this.white - this.black);
  }

  // Something to draw. The window is applied to the original levels, before anything is rounded to 8 bits.
  rendered({ width, level, inverted }) {
    if (this.bitmap && width === 1 && level === 0.5 && !inverted) return this.bitmap;
    const look = [width, level, inverted].join();
    if (look === this.look) return this.context.canvas;
    this.context ??= new OffscreenCanvas(this.width, this.height).getContext("2d", { willReadFrequently: true });
    this.output ??= this.context.createImageData(this.width, this.height);
    this.levels ??= this.decoded();
    const table = Uint8ClampedArray.from({ length: this.top + 1 }, (_, each) => {
      const shown = 255 * ((this.shade(each) - level) / width + 0.5);
      return inverted ? 255 - shown : shown;
    });
    const { levels, channels } = this;
    const [pixels, step] = [this.output.data, channels > 1 ? 1 : 0];
    for (let from = 0, to = 0; to < pixels.length; from += channels, to += 4) {
      pixels[to] = table[levels[from]];
      pixels[to + 1] = table[levels[from + step]];
      pixels[to + 2] = table[levels[from + 2 * step]];
      pixels[to + 3] = 255;
    }
    this.context.putImageData(this.output, 0, 0);
    this.look = look;
    return this.context.canvas;
  }

  decoded() {
    this.context.drawImage(this.bitmap, 0, 0);
    return this.context.getImageData(0, 0, this.width, this.height).data;
  }
}
