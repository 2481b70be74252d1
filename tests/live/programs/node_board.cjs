// Node's openai package: four agents post to one board, and two of them stream.
const OpenAI = require("openai");

const client = new OpenAI();
const board = [];

async function agent(name, stream) {
  for (let turn = 0; turn < 3; turn++) {
    const messages = [{ role: "user", content: `You are ${name}. The board: ${board.slice(-4)}` }];
    const reply = await client.chat.completions.create({ model: "small", messages, stream });
    let text = stream ? "" : reply.choices[0].message.content;
    if (stream) for await (const chunk of reply) text += chunk.choices[0].delta.content ?? "";
    board.push(`${name}: ${text}`);
  }
}

Promise.all(["ada", "bo", "cy", "di"].map((name, n) => agent(name, n % 2 === 0))).then(() =>
  console.log(board.join("\n")),
);
