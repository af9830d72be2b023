import torch
from language_model import LanguageModel, random_windows, read_arguments

MICRO_BATCHES = 6

torch.manual_seed(42)
text, steps = read_arguments()
model = LanguageModel().to("cuda" if torch.cuda.is_available() else "cpu")
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

for step in range(steps):
    optimizer.zero_grad()
    losses = []
    for _ in range(MICRO_BATCHES):
        loss = model(random_windows(text, 4)) / MICRO_BATCHES
        loss.backward()
        losses.append(loss.item())
    optimizer.step()
    mean = sum(losses)
    if step % 10 == 0:
        print(f"step {step} loss {mean:.4f}")
