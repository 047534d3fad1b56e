"""Two questions about the 442 diabetes patients of Efron, Hastie, Johnstone and Tibshirani (2004)."""

from sklearn.datasets import load_diabetes

import kdepjax as kd

patients = load_diabetes(as_frame=True, scaled=False).frame

print("Does the disease's progress depend on body mass index and blood pressure?")
print(kd.hsic_test(patients[["bmi", "bp"]], patients["target"], key=0))

print("\nDoes it progress differently in the two sexes?")
first, second = (group["target"] for _, group in patients.groupby("sex"))
print(kd.mmd_test(first, second, key=0))
